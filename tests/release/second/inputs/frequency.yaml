# The frequency baseline, which needs no training, on frames that are not resized.
DATASETS: {TRAIN: [truth.jsonl], TEST: [truth.jsonl]}
DATALOADER: {NUM_WORKERS: 0}
INPUT: {MIN_SIZE_TRAIN: [48], MIN_SIZE_TEST: 48}
MODEL:
  DEVICE: cpu
  RELATION_ON: true
  ROI_RELATION_HEAD: {PREDICTOR: FrequencyPredictor, FREQUENCY_SMOOTHING: 2.0, REQUIRE_BOX_OVERLAP: false}
TEST:
  RELATION: {REQUIRE_OVERLAP: false}
