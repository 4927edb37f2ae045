# The model `open-vocab`: frozen OWL-ViT, a rescorer, an attribute head and a relation head like the
# starter's. This config is the second training stage, on photos. To run both stages:
#   python tools/train_open_vocab.py GRAPHS... --out output/open-vocab
_BASE_: starter.yaml
OUTPUT_DIR: ./output/open-vocab
DATASETS:
  HOLD_OUT: 0.0
DATALOADER:
  NUM_WORKERS: 1
  ASPECT_RATIO_GROUPING: false
INPUT:
  MIN_SIZE_TRAIN: [768]
  MIN_SIZE_TEST: 768
  TO_BGR255: false
  PIXEL_MEAN: [0.0, 0.0, 0.0]
  HORIZONTAL_FLIP_PROB_TRAIN: 0.0  # a flipped photo costs another pass of OWL-ViT, for no gain
MODEL:
  ATTRIBUTE_ON: true
  DETECTOR:
    NAME: OpenVocab
    OPTIONS:
      lr_factor: 150.0
      other_names_rate: 0.6
      true_box_rate: 0.5
      similar:
        clothes: [uniform, suit, snowsuit, wetsuit, swimsuit, dress, jersey, shirt, t-shirt, blouse,
          tank top, sweater, sweatshirt, vest, jacket, coat, pants, jeans, snow pants, shorts, skirt]
        hat: [cap, helmet]
        shoe: [shoes, sneaker, sneakers, boot, boots]
        glasses: [sunglasses, goggles]
        tv: [computer]
        dining table: [desk, coffee table, counter, countertop]
        window: [windshield]
        road: [street]
        grass: [field, lawn]
        water: [ocean, sea, lake, river]
        building: [house]
      stuff: [sky, wall, ceiling, floor, ground, road, sidewalk, grass, water, snow, sand, beach,
        dirt, hill, mountain, fence, table, bed]
  ROI_HEADS:
    SCORE_THRESH: 0.001
    DETECTIONS_PER_IMG: 64
  ROI_RELATION_HEAD:
    USE_GT_BOX: false
    USE_GT_OBJECT_LABEL: false
    REQUIRE_BOX_OVERLAP: false
    # Nearly every pair is trained on, so that the probability of a relation is calibrated.
    BATCH_SIZE_PER_IMAGE: 384
    NUM_SAMPLE_PER_GT_REL: 1
    DEBIAS:  # "riding" and "lying on" say more than "on"
      METHOD: logit_adjustment
      OPTIONS:
        tau: 0.2
    OPTIONS:
      hidden_dim: 320
      dropout: 0.35
      jitter: 0.1
      alias_rate: 0.15
      rival_score: 0.25  # equals MIN_OBJECT_SCORE, so that hidden objects change nothing
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.000005  # at a higher learning rate, the head overfits the few training photos
  WEIGHT_DECAY: 0.05
  GRAD_NORM_CLIP: 0.0
  MAX_ITER: 720
  WARMUP_ITERS: 50
  LOG_PERIOD: 100
TEST:
  RELATION:
    REQUIRE_OVERLAP: false
PREDICT:
  MIN_SCORE: 0.05
  MIN_OBJECT_SCORE: 0.25
  MIN_ATTRIBUTE_SCORE: 0.3
  SHOW_FROM: 0.0
  TOP: 8
  MAX_PARTS: 2
  PARTS: [of, has, have, part of, head, face, hair, eye, ear, nose, mouth, lips, teeth, tongue, neck,
    arm, hand, finger, thumb, wrist, leg, foot, paw, hoof, tail, mane, fur, horn, tusk, trunk, beak,
    wing, beard, mustache, wheel, tire, window, windshield, headlight, door, roof, leaf, branch]
  ONE_SUBJECT: [wearing, holding, carrying, swinging, throwing, catching, hitting]
