# REACT in SGDet with its authors' VG150 recipe. They use a YOLOv8 detector. This config uses the
# published Faster R-CNN (MODEL.PRETRAINED_DETECTOR_CKPT), to be comparable with the other heads.
_BASE_: e2e_relation_X_101_32_8_FPN_1x.yaml
OUTPUT_DIR: ./output/react
MODEL:
  ROI_HEADS:
    FG_IOU_THRESHOLD: 0.3
  ROI_RELATION_HEAD:
    PREDICTOR: REACTPredictor
    USE_GT_BOX: false
    USE_GT_OBJECT_LABEL: false
    BATCH_SIZE_PER_IMAGE: 256
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.025
  MOMENTUM: 0.75
  MAX_ITER: 144300  # 20 epochs
  VAL_PERIOD: 7215
  CHECKPOINT_PERIOD: 7215
TEST:
  RELATION:
    REQUIRE_OVERLAP: true
