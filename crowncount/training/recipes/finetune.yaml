# For a small dataset, or a CPU, starting from trained weights. Colour changes are mild, since colour tells species apart.
epochs: 100
batch: 16
imgsz: 640
crop: 320
lr: 0.002
weight_decay: 0.05
augment: {mosaic: 0.3, zoom: [0.7, 1.4], stretch: 0.2, flip: all, rotate: 0.3, brightness: 0.2, colour: 0.15, sharpness: 0.3}
