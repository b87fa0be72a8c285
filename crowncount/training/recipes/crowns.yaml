# The bundled model's recipe. docs/reference/model-card.md gives the command.
epochs: 52
batch: 16
imgsz: 640
crop: 320
gsd_m: 0.08
activation: hardswish
fallback: tree
optimizer: muon
lr: 0.002
weight_decay: 0.1
schedule: linear
freeze: 1
validations: 1
# Validation skips the forests, whose labels are incomplete, so it cannot choose these. The model card says what did.
confidence: 0.37
iou: 0.5
count_feedback: 6
augment:
  {mosaic: 0.3, zoom: [0.5, 1.55], stretch: 0.25, flip: all, rotate: 0.3, brightness: 0.3, colour: 0.3, tone: 0.25,
   sharpness: 0.35, false_colour: 0.08, coarsen: 0.3, transplant: 0.27, orchard: 0.06, least_visible: 0.4}
sources:  # the first match wins
  # Plots in which most trees have no box.
  neon_TEAK_04[57].*: &patchy {gsd_m: 0.1, weight: 2, recolour: 0.3, unlabelled: [tree]}
  neon_TEAK_05[04].*: *patchy
  neon_TEAK_060.*: *patchy
  # Tightly boxed, but few: drawn more often, they are learned by heart.
  neon_*: {gsd_m: 0.1, weight: 10, recolour: 0.3, leafy: 0.15, unlabelled: [tree], trust: 0.7}
  idtrees_*: {gsd_m: 0.1, weight: 3, recolour: 0.3, leafy: 0.3, unlabelled: [tree], trust: 0.3}
  # Contrast-equalised, and rotated after labelling, which swelled the boxes.
  topview_*: {gsd_m: 0.096, weight: 0.5, recolour: 0.8, box_scale: 0.87, unlabelled: [tree], trust: 0.3}
  # Coarser than this, a banana looks like any small tree.
  banana_*: {gsd_m: 0.025, weight: 0.8, zoom: [0.75, 1.6], coarsest_m: 0.12, recolour: 0.4, letterbox: 0.15, unlabelled: [tree], trust: 0.9}
  # Oil palms, with a magenta cast.
  Stan*: {weight: 2, zoom: [0.45, 1.4], recolour: 0.7, unlabelled: [tree], trust: 0.9}
  # Larch: the only crisp forest, so it is shown at every size, from saplings to park trees.
  B0*: {weight: 1.6, zoom: [0.4, 2.6], recolour: 0.5, donor: true}
  # NEON's open stands, and then its closed ones, whose labels miss many trees.
  ABBY_*: &open {weight: 1.3, recolour: 0.3, leafy: 0.2, box_scale: 0.9, donor: true, unlabelled: [tree], trust: 0.5}
  CLBJ_*: *open
  DSNY_*: *open
  JERC_*: *open
  DEJU_*: {weight: 0.6, recolour: 0.3, box_scale: 0.9, unlabelled: [tree], trust: 0.4}
  "*": {weight: 1.2, recolour: 0.3, leafy: 0.35, box_scale: 0.9, donor: true, unlabelled: [tree], trust: 0.3}
