import numpy as np
import pyogrio.raw
import pytest
import shapely
from affine import Affine
from PIL import Image
from pyproj import Transformer

from crowncount.engines.runtime import PADDING_VALUE
from crowncount.errors import BadInput
from crowncount.training.dataset import load
from crowncount.training.dataset.cutting.outlines import read_outlines
from crowncount.training.dataset.cutting.species_table import read_species_table
from crowncount.training.dataset.cutting.tiles import cut_tiles
from crowncount.training.dataset.splitting import split_dataset
from tests.support.images import EAST, NORTH, UTM, make_north_up_transform, write_geotiff
from tests.training.dataset.factories import list_crowns, make_canopy, write_file, write_geojson

NORTH_UP = make_north_up_transform(0.1)
BOXES = [(10, 20, 40, 50), (120, 60, 160, 90)]
TILED = {("all", "site_x0_y0"): [("oak", 10, 20, 40, 50)], ("all", "site_x100_y0"): [("pine", 20, 60, 60, 90)]}
SPECIES = [{"species": "oak"}, {"species": "pine"}]


def to_map_polygons(*boxes, crs=UTM):
    transform = Transformer.from_crs(UTM, crs, always_xy=True).transform
    shapes = shapely.box(*(np.array(boxes) * (0.1, -0.1, 0.1, -0.1) + (EAST, NORTH) * 2).T)
    return shapely.transform(shapes, transform, interleaved=False)


def make_site_image():
    rgb = make_canopy(200, 100)
    for left, top, right, bottom in BOXES:
        rgb[top:bottom, left:right] = (250, 10, 10)
    return rgb


def cut_and_load(tmp_path, raster, labels, **options):
    tiled = cut_tiles([raster], tmp_path / "out", read_outlines([labels]), **{"size": 100} | options)
    return load(tmp_path / "out"), tiled.warnings


def assert_boxes_match_red_crowns(dataset):
    for tile in dataset.samples:
        rgb = np.asarray(Image.open(tile.image))
        rows, columns = np.nonzero((rgb[..., 0] > 170) & (rgb[..., 1] < 80))
        assert tile.boxes[0] == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1)


@pytest.mark.parametrize(
    ("name", "crs"), [("a.geojson", UTM), ("a.geojson", "EPSG:4326"), ("a.shp", "EPSG:3857"), ("a.gpkg", "EPSG:4326")]
)
def test_labels_in_any_crs_align_with_their_crowns(tmp_path, name, crs):
    shapes, species = shapely.to_wkb(to_map_polygons(*BOXES, crs=crs)), np.array(["oak", "pine"], object)
    pyogrio.raw.write(str(tmp_path / name), shapes, [species], ["Species"], crs=crs, geometry_type="Polygon")
    dataset, warnings = cut_and_load(tmp_path, write_geotiff(tmp_path / "site.tif", make_site_image()), tmp_path / name)
    assert (list_crowns(dataset), warnings) == (TILED, [])
    assert dataset.gsd_m == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize(
    ("rgb", "transform"),
    [
        (make_site_image()[::-1], NORTH_UP @ Affine(1, 0, 0, 0, -1, 100)),
        (np.rot90(make_site_image()), NORTH_UP @ Affine(0, -1, 200, 1, 0, 0)),
        (make_site_image().repeat(2, axis=1), NORTH_UP @ Affine.scale(0.5, 1)),
        (make_site_image().repeat(4, axis=0).repeat(4, axis=1), NORTH_UP @ Affine.scale(0.25)),
        (make_site_image().astype(np.uint16) * 257, NORTH_UP),
    ],
    ids=["south up", "turned", "oblong pixels", "finer", "16-bit"],
)
def test_the_same_ground_stored_another_way_gives_the_same_tiles(tmp_path, rgb, transform):
    labels = write_geojson(tmp_path / "a.geojson", to_map_polygons(*BOXES), SPECIES)
    dataset, _ = cut_and_load(
        tmp_path, write_geotiff(tmp_path / "site.tif", rgb, transform=transform), labels, gsd_m=0.1
    )
    assert list_crowns(dataset) == TILED
    assert_boxes_match_red_crowns(dataset)


def test_enlarged_tiles_keep_their_boxes_on_the_crowns(tmp_path):
    labels = write_geojson(tmp_path / "a.geojson", to_map_polygons(*BOXES), SPECIES)
    dataset, _ = cut_and_load(
        tmp_path, write_geotiff(tmp_path / "site.tif", make_site_image()), labels, gsd_m=0.05, size=200
    )
    assert (len(dataset.samples), dataset.gsd_m) == (2, 0.05)
    assert_boxes_match_red_crowns(dataset)


def test_a_crown_on_a_seam_is_in_both_tiles_but_a_sliver_is_not(tmp_path):
    labels = write_geojson(tmp_path / "a.geojson", to_map_polygons((80, 10, 120, 40), (62, 60, 102, 90)), SPECIES)
    assert list(
        list_crowns(cut_and_load(tmp_path, write_geotiff(tmp_path / "site.tif", make_site_image()), labels)[0]).values()
    ) == [
        [("oak", 80, 10, 100, 40), ("pine", 62, 60, 100, 90)],
        [("oak", 0, 10, 20, 40)],
    ]


@pytest.mark.parametrize(("background", "lefts"), [(False, [0]), (True, [0, 200, 250])])
def test_nodata_tiles_are_dropped_and_unlabelled_tiles_need_background(tmp_path, background, lefts):
    rgb = make_canopy(350, 100)
    rgb[:, 100:200] = 0
    labels = write_geojson(tmp_path / "a.geojson", to_map_polygons(*BOXES), SPECIES)
    dataset, warnings = cut_and_load(
        tmp_path, write_geotiff(tmp_path / "site.tif", rgb, nodata=0), labels, background=background
    )
    assert [tile.image.name for tile in dataset.samples] == [f"site_x{left}_y0.jpg" for left in lefts]
    assert "Crowns that lie mostly off the imagery were left out (1)." in warnings


def make_orchard_boxes(left, top, columns, rows, step=20):
    """Boxes of 16 px in rows."""
    return [
        (x, y, x + 16, y + 16)
        for x in range(left, left + columns * step, step)
        for y in range(top, top + rows * step, step)
    ]


def write_oak_outlines(path, boxes):
    return write_geojson(path, to_map_polygons(*boxes), [{"species": "oak"}] * len(boxes))


@pytest.mark.parametrize(
    "boxes",
    [
        make_orchard_boxes(152, 152, 5, 5),
        make_orchard_boxes(2, 2, 10, 20),
        make_orchard_boxes(2, 2, 4, 4) + make_orchard_boxes(322, 322, 4, 4),
    ],
    ids=["a plot in the middle", "one half", "two corners"],
)
def test_outlines_that_cover_only_a_part_are_refused(tmp_path, boxes):
    raster, labels = (
        write_geotiff(tmp_path / "site.tif", make_canopy(400, 400)),
        write_oak_outlines(tmp_path / "a.geojson", boxes),
    )
    with pytest.raises(BadInput, match=r"only a part of site\.tif.*`labelled`"):
        cut_and_load(tmp_path, raster, labels)
    assert len(cut_and_load(tmp_path, raster, labels, background=True)[0].samples) == 16


def test_empty_ground_and_small_clearings_need_no_outlines(tmp_path):
    rgb = make_canopy(400, 200)
    rgb[:, 200:] = 0
    boxes = [box for box in make_orchard_boxes(2, 2, 10, 10) if box not in make_orchard_boxes(62, 62, 4, 4)]
    dataset, _ = cut_and_load(
        tmp_path, write_geotiff(tmp_path / "site.tif", rgb, nodata=0), write_oak_outlines(tmp_path / "a.geojson", boxes)
    )
    assert sum(len(tile.labels) for tile in dataset.samples) == 84


def test_only_the_labelled_area_is_written_and_its_empty_part_is_background(tmp_path):
    raster = write_geotiff(tmp_path / "site.tif", make_canopy(400, 400))
    labels = write_oak_outlines(tmp_path / "a.geojson", [*make_orchard_boxes(152, 152, 2, 5), (10, 10, 26, 26)])
    l_shape = shapely.union_all(to_map_polygons((150, 150, 200, 250), (150, 200, 250, 250)))
    area = write_geojson(tmp_path / "area.geojson", [l_shape, *to_map_polygons((300, 20, 360, 80))], [{}, {}])
    tiled = cut_tiles([raster], tmp_path / "out", read_outlines([labels], labelled=area))
    tiles = {tile.image.stem: tile for tile in tiled.samples}
    assert {name: len(tile.labels) for name, tile in tiles.items()} == {"site_x150_y150": 10, "site_x300_y20": 0}
    rgb = np.asarray(Image.open(tiles["site_x150_y150"].image), int)
    assert np.abs(rgb[:48, 56:] - PADDING_VALUE).max() <= 2
    assert np.abs(rgb[56:] - make_canopy(400, 400)[206:250, 150:250]).mean() < 2
    assert tiled.warnings == ["Crowns that lie mostly off the labelled ground were left out (1)."]


def test_a_row_with_no_geometry_is_skipped_with_a_warning(tmp_path):
    labels = write_geojson(tmp_path / "a.geojson", [*to_map_polygons(*BOXES), shapely.Polygon()], [*SPECIES, {}])
    dataset, (warning,) = cut_and_load(tmp_path, write_geotiff(tmp_path / "site.tif", make_site_image()), labels)
    assert list_crowns(dataset) == TILED
    assert "no geometry" in warning


@pytest.mark.parametrize(("checked", "tiles"), [([0, 0], 2), ([0, 1], 1)])
def test_a_surveys_trees_are_read_as_they_were_edited_in_its_checked_patches(tmp_path, checked, tiles):
    """The oak was renamed and nudged, the second crown was deleted, and a pine was added far from any box."""
    layers = {
        "trees": (
            "Point",
            shapely.centroid(to_map_polygons((12, 20, 42, 50), (150, 10, 180, 40))),
            "species",
            ["elm", "pine"],
        ),
        "crowns": ("Polygon", to_map_polygons(BOXES[0], (120, 60, 150, 90)), "species", ["oak", "oak"]),
        "checks": (
            "Polygon",
            to_map_polygons((0, 0, 100, 100), (100, 0, 200, 100)),
            "checked",
            list(map(bool, checked)),
        ),
    }
    for layer, (kind, shapes, field, values) in layers.items():
        columns = [np.array(values, bool if field == "checked" else object)]
        path = str(tmp_path / "survey.gpkg")
        pyogrio.raw.write(path, shapely.to_wkb(shapes), columns, [field], layer=layer, crs=UTM, geometry_type=kind)
    dataset, _ = cut_and_load(
        tmp_path, write_geotiff(tmp_path / "site.tif", make_site_image()), tmp_path / "survey.gpkg"
    )
    assert list(list_crowns(dataset).values()) == [[("elm", 12, 20, 42, 50)], [("pine", 50, 10, 80, 40)]][-tiles:]


@pytest.mark.parametrize("side_px", [620, 1340])
def test_220_crowns_on_under_two_hectares_are_tiled_and_split_at_the_defaults(tmp_path, side_px):
    raster = write_geotiff(
        tmp_path / "site.tif", make_canopy(side_px, side_px), transform=make_north_up_transform(134 / side_px)
    )
    boxes = [(x - 25, y - 25, x + 41, y + 41) for x, y, *_ in make_orchard_boxes(35, 35, 15, 15, step=89)[:220]]
    tiled = cut_tiles([raster], tmp_path / "out", read_outlines([write_oak_outlines(tmp_path / "a.geojson", boxes)]))
    splits = split_dataset(tiled, by_pixels=False).splits
    assert sum(map(len, splits.values())) == len(tiled.samples) == 16
    assert len(splits["train"]) >= 12


def test_without_labels_tiles_with_vegetation_are_written(tmp_path):
    rgb = make_canopy(200, 100)
    rgb[:, :100] = (190, 165, 140)
    (tile,) = cut_tiles([write_file(tmp_path / "photo.png", rgb)], tmp_path / "out", size=100).samples
    assert np.abs(np.asarray(Image.open(tile.image), int) - rgb[:, 100:]).mean() < 2
    assert not (tmp_path / "out/labels").exists()


@pytest.mark.parametrize(
    ("shapes", "rows", "crs", "cause"),
    [
        (to_map_polygons(*BOXES), SPECIES, "EPSG:32612", "No crown lies on the imagery"),
        (to_map_polygons(*BOXES), SPECIES, None, "should hold longitude and then latitude"),
        (shapely.centroid(to_map_polygons(*BOXES)), SPECIES, UTM, "a.geojson, feature 1 is a Point"),
        (
            to_map_polygons(*BOXES),
            [{"species": "oak"}, {"species": " "}],
            UTM,
            "no species .1.: feature 2 of a.geojson",
        ),
    ],
)
def test_outlines_that_cannot_be_used_are_refused_and_nothing_is_left(tmp_path, shapes, rows, crs, cause):
    with pytest.raises(BadInput, match=cause):
        cut_and_load(
            tmp_path,
            write_geotiff(tmp_path / "site.tif", make_site_image()),
            write_geojson(tmp_path / "a.geojson", shapes, rows, crs),
        )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.geojson", "site.tif"]


@pytest.mark.parametrize("gsd_m", [5, 0.0005])
def test_a_resolution_in_the_wrong_unit_is_refused(tmp_path, gsd_m):
    with pytest.raises(BadInput, match="Is the unit metres"):
        cut_tiles([write_geotiff(tmp_path / "site.tif", make_site_image())], tmp_path / "out", gsd_m=gsd_m)


def test_outlines_require_a_georeferenced_raster(tmp_path):
    with pytest.raises(BadInput, match=r"site\.png: .*coordinate reference system"):
        cut_and_load(
            tmp_path,
            write_file(tmp_path / "site.png", make_site_image()),
            write_geojson(tmp_path / "a.geojson", to_map_polygons(*BOXES), SPECIES),
        )


def test_species_come_from_the_table_and_are_renamed(tmp_path):
    table = read_species_table(write_file(tmp_path / "t.csv", "tag,name\n7,Quercus alba\nb2,Acer\n"), "tag", "name")
    shapes = to_map_polygons(*BOXES, (0, 0, 5, 5), BOXES[0])
    labels = write_geojson(tmp_path / "a.geojson", shapes, [{"tag": 7.0}, {"tag": "B2 "}, {"tag": 9}, {"tag": 7}])
    outlines = read_outlines([labels], "tag", table, "unknown", ["quercus*=oak", "*=other"])
    assert [outlines.classes[label] for label in outlines.labels] == ["oak", "other", "other"]
    assert outlines.warnings == [
        "Crowns with no species were named 'unknown' (1): feature 3 of a.geojson (9).",
        "Repeated outlines were counted once (1).",
    ]


@pytest.mark.parametrize(
    "content",
    [
        'id,species\n1,Épicéa\n2,"Pinus, sp."\n3,NA\n',
        "\ufeffID ; Species\r\n1;Épicéa\r\n\r\n2.0;Pinus, sp.\r\n;\r\n",
        "Survey of plot 4\n\nspecies\tid\tnote\n Épicéa \t1\nPinus, sp.\0\t2\tleans\népicéa\t1\n",
    ],
)
def test_a_species_table_as_spreadsheets_save_it_gives_the_same_species(tmp_path, content):
    assert read_species_table(write_file(tmp_path / "t.csv", content), "id", "species") == {
        "1": "Épicéa",
        "2": "Pinus, sp.",
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,species\n1,oak\n1,pine\n", "line 3: 1 is pine here, but oak"),
        ("id,species\n1,Pinus, sp.\n", "line 2: more cells"),
        ('id,species\n1,"oak\n2,pine\n', "line 3: "),
        ("id,species\n1,\n", "no row with both"),
        ("tag,name\n1,oak\n", "no header row with both 'id' and 'species'"),
        ("id,species\n1,chêne\n".encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_an_ambiguous_species_table_is_refused_at_its_line(tmp_path, content, cause):
    with pytest.raises(BadInput, match=cause):
        read_species_table(write_file(tmp_path / "t.csv", content), "id", "species")
