# The YOLOv8n-CMEA-DPSA paper's recipe. Where it is silent, the values are Ultralytics' defaults.
epochs: 200
batch: 4
imgsz: 640
activation: silu
optimizer: sgd
lr: 0.01
schedule: linear
warmup: 0.015
momentum: 0.937
weight_decay: 0.0005
augment: {mosaic: 1.0, zoom: [0.5, 1.5], flip: horizontal, brightness: 0.4}
