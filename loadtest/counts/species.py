"""`python -m loadtest.counts.species DATA`: the accuracy and the speed of naming species, on sites not trained on."""

import csv
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
import typer
from scipy.spatial import KDTree

import crowncount
from crowncount.engines.backbone.runner import Backbone
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.records.predictions import UNCLASSIFIED
from crowncount.survey.species.classifier import Classifier, fit_classifier
from crowncount.survey.species.features import compute_features
from crowncount.survey.species.naming import predict_species
from loadtest.counts.sites import load_plantation
from loadtest.counts.unseen import LabelledImage, list_dataset_images, list_idtrees_images

_DRAW_COUNT = 20
_MIN_TREES_PER_SPECIES = 40


def embed_labelled_crowns(images: Iterable[LabelledImage], backbone: Backbone) -> tuple[np.ndarray, np.ndarray]:
    features, names = [], []
    for image in images:
        with closing(open_image(image.path, Options(), SurveySettings.resolve())) as source:
            features.append(compute_features(source, image.boxes, backbone))
        names += image.names
    return np.concatenate(features), np.array(names)


def print_few_shot_accuracy(title: str, features: np.ndarray, species: np.ndarray) -> None:
    """Print the balanced accuracy on the crowns that are not examples. A crown that is left unnamed is an error."""
    names, labels = np.unique(species, return_inverse=True)
    print(title, dict(Counter(species.tolist())))
    for example_count in (5, 20):
        rng, accuracies, unnamed_fractions = np.random.default_rng(0), [], []
        for _ in range(_DRAW_COUNT):
            examples = np.concatenate(
                [rng.permutation(np.flatnonzero(species == name))[:example_count] for name in names]
            )
            classifier = fit_classifier(features[examples], species[examples].tolist(), features)
            predicted = np.delete(classifier.predict_species(features, np.ones(len(labels), bool)).labels, examples)
            expected = np.delete(labels, examples)
            accuracies.append(np.mean(np.bincount(expected, predicted == expected) / np.bincount(expected)))
            unnamed_fractions.append(np.mean(predicted == UNCLASSIFIED))
        print(f"  {example_count} examples each: {np.mean(accuracies):.1%}, {np.mean(unnamed_fractions):.1%} unnamed")


def print_bundled_names(title: str, features: np.ndarray) -> None:
    classifier = Classifier.load("bundled")
    labels = classifier.predict_species(features, np.ones(len(features), bool)).labels
    print(f"{title}, bundled classifier:", dict(Counter(classifier.species[label] for label in labels)), flush=True)


def measure_plantation(directory: Path, backbone: Backbone) -> None:
    site = load_plantation(directory)
    result = crowncount.detect(site.image)
    start_time, start_cpu_time = time.monotonic(), time.process_time()
    with closing(open_image(site.image, Options(), SurveySettings.resolve())) as source:
        features = compute_features(source, result.detections.boxes, backbone)
    elapsed_s, cpu_s = time.monotonic() - start_time, time.process_time() - start_cpu_time
    print(f"Features of {len(features):,} detections: {elapsed_s:.0f} s, {cpu_s:.0f} s of processor time")
    named = predict_species(result, features, Classifier.load("bundled"))
    distances, rows = KDTree(named.listed.centres).query(site.points)
    rows = rows[distances < np.median(named.boxes[:, 2] - named.boxes[:, 0]) / 2]
    print("Plantation, labelled palms:", named.count_by_species(named.labels[rows]), "all trees:", named.counts)
    examples = result.corrected(
        [crowncount.Change(op="rename", id=id, species="palm") for id in result.ids[rows[::1500]]], ""
    )
    start_cpu_time = time.process_time()
    named = predict_species(examples, features)
    print(f"Fitting and naming again: {time.process_time() - start_cpu_time:.2f} s of processor time")
    print("  From", np.count_nonzero(examples.named_by_user), "examples:", named.count_by_species(named.labels[rows]))


def measure_species(data: Path) -> None:
    with closing(Backbone(SurveySettings.resolve())) as backbone:
        features, names = embed_labelled_crowns(list_dataset_images(data / "sites/larch", "B03"), backbone)
        print_few_shot_accuracy("Larch B03", features, np.where(names == "other_tree", "other", "larch"))
        print_few_shot_accuracy("Larch B03", features, np.where(np.char.endswith(names, "damage"), "damaged", names))
        print_bundled_names("Larch B03", features)
        with (data / "idtrees/train_data.csv").open() as file:
            taxa = {row["indvdID"]: row["taxonID"] for row in csv.DictReader(file)}
        for site in ("MLBS", "OSBS"):
            features, ids = embed_labelled_crowns(list_idtrees_images(data / "idtrees", site), backbone)
            print_bundled_names(f"IDTReeS {site}", features)
            species = np.array([taxa.get(id, "") for id in ids])
            common = [name for name, count in Counter(species).items() if name and count >= _MIN_TREES_PER_SPECIES]
            print_few_shot_accuracy(
                f"IDTReeS {site}", features[np.isin(species, common)], species[np.isin(species, common)]
            )
        for title, directory, prefix in (
            ("Planted forest", "sites/planted-forest", ""),
            ("Bananas", "crowns", "banana_corte"),
        ):
            print_bundled_names(
                title, embed_labelled_crowns(list_dataset_images(data / directory, prefix), backbone)[0]
            )
        measure_plantation(data / "sites/plantation", backbone)


if __name__ == "__main__":
    typer.run(measure_species)
