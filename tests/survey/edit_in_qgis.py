"""Edits a survey's GeoPackage through QGIS's own edit buffers, as a user does. It runs on QGIS's Python, not ours."""

import sys

from qgis.core import QgsApplication, QgsGeometry, QgsProject, QgsVectorLayer, QgsVectorLayerUtils, edit


def edit_survey(path):
    trees, checks = (QgsVectorLayer(f"{path}|layername={name}", name, "ogr") for name in ("trees", "checks"))
    ids = {feature["id"]: feature.id() for feature in trees.getFeatures()}
    moved = trees.getFeature(ids[3]).geometry()
    with edit(trees):
        trees.deleteFeature(ids[1])
        trees.changeAttributeValue(ids[2], trees.fields().indexOf("species"), "Scots pine")
        trees.changeGeometry(ids[3], trees.getFeature(ids[4]).geometry().combine(moved).centroid())
        added = QgsVectorLayerUtils.createFeature(trees, QgsGeometry.fromRect(trees.extent()).centroid())
        added["species"] = "björk"
        trees.addFeature(added)
    with edit(checks):
        for feature in checks.getFeatures():
            checks.changeAttributeValue(feature.id(), checks.fields().indexOf("checked"), True)
    trees.saveStyleToDatabase("forester", "", True, "")
    QgsProject.instance().addMapLayers([trees, checks])
    assert QgsProject.instance().write(f"geopackage:{path}?projectName=fieldwork")


def print_project(path):
    """Print the tree count and the styles that QGIS finds when it opens the stored project."""
    assert QgsProject.instance().read(f"geopackage:{path}?projectName=fieldwork")
    (trees,) = QgsProject.instance().mapLayersByName("trees")
    print(trees.featureCount(), *trees.listStylesInDatabase()[2])


application = QgsApplication([], False)
application.initQgis()
{"edit": edit_survey, "print": print_project}[sys.argv[1]](sys.argv[2])
application.exitQgis()
