# PE-Net with its authors' recipe, on the published detector (MODEL.PRETRAINED_DETECTOR_CKPT).
# GLOVE_DIR should hold glove.6B.300d.txt. Their PredCls and SGCls results use
# TEST.RELATION.NMS 0.6, which is off here because the other heads' results do not use it.
_BASE_: e2e_relation_X_101_32_8_FPN_1x.yaml
OUTPUT_DIR: ./output/penet
MODEL:
  ROI_RELATION_HEAD:
    PREDICTOR: PENetPredictor
    BATCH_SIZE_PER_IMAGE: 512
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.001
  MAX_ITER: 60000
  STEPS: [28000, 48000]
  SCHEDULE:
    TYPE: WarmupMultiStepLR
