# IMP with the original's recipe. For SGCls, add SOLVER.BASE_LR 0.001.
_BASE_: e2e_relation_X_101_32_8_FPN_1x.yaml
OUTPUT_DIR: ./output/imp
MODEL:
  ROI_RELATION_HEAD:
    PREDICTOR: IMPPredictor
SOLVER:
  IMS_PER_BATCH: 12
  MAX_ITER: 50000
