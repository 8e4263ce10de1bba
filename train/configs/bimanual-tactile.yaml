# Two arms, three cameras and four tactile cameras. To train without touch, add
# mixture.datasets.0.tactile=false: those files are then never opened, and the streams are blank.
mixture:
  datasets:
    - path: data/tactile
sample:
  streams:
    head: {source: observation.images.head, size: [224, 224], offsets: [-3, 0]}
    left_wrist: {source: observation.images.left_wrist, size: [224, 224]}
    right_wrist: {source: observation.images.right_wrist, size: [224, 224]}
    left_touch_0: {source: observation.images.left_tactile_0, size: [64, 96], optional: true}
    left_touch_1: {source: observation.images.left_tactile_1, size: [64, 96], optional: true}
    right_touch_0: {source: observation.images.right_tactile_left, size: [64, 96], optional: true}
    right_touch_1: {source: observation.images.right_tactile_right, size: [64, 96], optional: true}
    state: {source: observation.state, pad_to: 32}
    actions: {source: action, horizon: 50, pad_to: 32}
train:
  steps: 10000
  run_dir: runs/bimanual-tactile
