# MOTIFS that also predicts attributes. Its detector must have been trained with ATTRIBUTE_ON.
# The protocol is SGCls, because in PredCls the model is given the attributes.
_BASE_: e2e_relation_X_101_32_8_FPN_1x.yaml
OUTPUT_DIR: ./output/motifs_attributes
MODEL:
  ATTRIBUTE_ON: true
  ROI_RELATION_HEAD:
    PREDICTOR: MotifPredictor
    USE_GT_OBJECT_LABEL: false
SOLVER:
  IMS_PER_BATCH: 12
  MAX_ITER: 50000
