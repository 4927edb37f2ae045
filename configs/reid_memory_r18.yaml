# Re-identification from crops with no identity, by the exemplar memory alone. See docs/reid.md.
_BASE_: reid_r18.yaml
OUTPUT_DIR: output/reid_memory
INPUT:  # with no second view of a person, only augmentation teaches what to ignore
  BRIGHTNESS: 0.3
  CONTRAST: 0.2
  SATURATION: 0.1
REID:
  MAX_SHIFT: 8
  ERASE_PROB_TRAIN: 0.5
SOLVER:
  BASE_LR: 3.0e-05  # a network that changes faster leaves the memory's rows behind
