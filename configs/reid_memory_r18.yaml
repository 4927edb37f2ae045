# Re-identification from unlabelled crops, with only the exemplar memory.
# It helps on 1,920 crops of Market-1501, and harms on all 12,936. See docs/results.md.
_BASE_: reid_r18.yaml
OUTPUT_DIR: output/reid_memory
INPUT:  # with no second view of a person, only augmentation teaches what to ignore
  BRIGHTNESS: 0.5
  CONTRAST: 0.4
  SATURATION: 0.4
  HUE: 0.04
REID:
  MAX_SHIFT: 14
  ERASE_PROB_TRAIN: 0.5
  MEMORY:
    NEIGHBOURS_FROM_EPOCH: 2
SOLVER:
  BASE_LR: 1.0e-04
