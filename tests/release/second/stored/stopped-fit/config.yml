CACHE:
  DIR: stopped-fit/.detector-cache
  MAPS_GB: 4.0
DATALOADER:
  ASPECT_RATIO_GROUPING: false
  NUM_WORKERS: 0
  SIZE_DIVISIBILITY: 0
DATASETS:
  ALLOW_INVERTED_BOXES: false
  CAPTIONS: ''
  DECIMAL: null
  DETECTIONS: []
  ENCODING: utf-8-sig
  HOLD_OUT: 0.25
  IMAGES: ''
  TEST: []
  TO_TEST: null
  TRAIN:
  - /tmp/sgg-release/truth.jsonl
  UNLABELLED: []
  VAL: []
  VG_VAL_IMAGES: 5000
  VOCABULARY: /tmp/sgg-release/stopped-fit/fit_vocabulary.json
  WITHOUT_PREDICATES: []
DETECTED_SGG_DIR: .
DTYPE: float32
GLOVE_DIR: /tmp/sgg-release
INPUT:
  BRIGHTNESS: 0.0
  CONTRAST: 0.0
  HORIZONTAL_FLIP_PROB_TRAIN: 0.0
  HUE: 0.0
  MAX_SIZE_TEST: 1333
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 48
  MIN_SIZE_TRAIN:
  - 48
  PIXEL_MEAN:
  - 0.0
  - 0.0
  - 0.0
  PIXEL_STD:
  - 1.0
  - 1.0
  - 1.0
  SATURATION: 0.0
  TO_BGR255: false
  VERTICAL_FLIP_PROB_TRAIN: 0.0
MODEL:
  ATTRIBUTE_ON: true
  BACKBONE:
    CONV_BODY: R-50-FPN
    FREEZE_CONV_BODY_AT: 2
    NORM: frozen
  CLS_AGNOSTIC_BBOX_REG: false
  DETECTOR:
    NAME: OpenVocab
    OPTIONS:
      aliases:
        airplane:
        - plane
        - jet
        - aircraft
        apple:
        - apples
        backpack: []
        banana:
        - bananas
        baseball bat:
        - bat
        baseball glove:
        - glove
        - baseball mitt
        - mitt
        bear:
        - polar bear
        bed: []
        bench: []
        bicycle:
        - bike
        bird:
        - duck
        - seagull
        - pigeon
        - goose
        - parrot
        - swan
        boat:
        - ship
        - sailboat
        - canoe
        book:
        - books
        bottle:
        - water bottle
        - wine bottle
        - beer bottle
        bowl: []
        broccoli: []
        bus:
        - school bus
        cake:
        - cupcake
        - birthday cake
        car:
        - suv
        - taxi
        - van
        - minivan
        - sedan
        - jeep
        carrot:
        - carrots
        cat:
        - kitten
        cell phone:
        - phone
        chair:
        - armchair
        - office chair
        - stool
        clock: []
        couch:
        - sofa
        cow:
        - bull
        - calf
        cup:
        - mug
        - coffee cup
        - coffee mug
        - glass
        dining table:
        - table
        dog:
        - puppy
        donut:
        - donuts
        elephant: []
        fire hydrant:
        - hydrant
        fork: []
        frisbee: []
        giraffe: []
        hair drier:
        - hair dryer
        handbag:
        - purse
        - bag
        horse:
        - pony
        hot dog: []
        keyboard: []
        kite: []
        knife: []
        laptop: []
        microwave: []
        motorcycle:
        - motorbike
        - scooter
        - dirt bike
        mouse:
        - computer mouse
        orange:
        - oranges
        oven:
        - stove
        parking meter: []
        person:
        - man
        - woman
        - boy
        - girl
        - guy
        - lady
        - child
        - baby
        - toddler
        - gentleman
        - player
        - skier
        - surfer
        - skateboarder
        - skater
        - snowboarder
        - batter
        - catcher
        - umpire
        - pitcher
        - spectator
        - pedestrian
        - biker
        - cyclist
        - driver
        - passenger
        - athlete
        - chef
        - worker
        - soccer player
        pizza:
        - pizza slice
        potted plant:
        - plant
        - houseplant
        - flower pot
        refrigerator:
        - fridge
        remote:
        - remote control
        - controller
        - wii controller
        sandwich:
        - burger
        - hamburger
        scissors: []
        sheep:
        - lamb
        sink: []
        skateboard: []
        skis:
        - ski
        snowboard: []
        spoon: []
        sports ball:
        - ball
        - tennis ball
        - soccer ball
        - baseball
        stop sign: []
        suitcase:
        - luggage
        surfboard: []
        teddy bear:
        - stuffed bear
        - stuffed animal
        tennis racket:
        - racket
        tie:
        - necktie
        toaster: []
        toilet: []
        toothbrush: []
        traffic light:
        - traffic signal
        train:
        - locomotive
        - train car
        truck:
        - fire truck
        tv:
        - television
        - monitor
        - computer monitor
        umbrella: []
        vase: []
        wine glass: []
        zebra: []
      dropout: 0
      hidden_dim: 8
      lr_factor: 15.0
      model: owl-vit
      names: []
      other_names_rate: 0.0
      query_lr_factor: 5.0
      rank: 4
      references: 8
      similar:
        building:
        - house
        clothes:
        - uniform
        - suit
        - snowsuit
        - wetsuit
        - swimsuit
        - dress
        - jersey
        - shirt
        - t-shirt
        - blouse
        - tank top
        - sweater
        - sweatshirt
        - vest
        - jacket
        - coat
        - pants
        - jeans
        - snow pants
        - shorts
        - skirt
        dining table:
        - desk
        - coffee table
        - counter
        - countertop
        glasses:
        - sunglasses
        - goggles
        grass:
        - field
        - lawn
        hat:
        - cap
        - helmet
        road:
        - street
        shoe:
        - shoes
        - sneaker
        - sneakers
        - boot
        - boots
        tv:
        - computer
        water:
        - ocean
        - sea
        - lake
        - river
        window:
        - windshield
      stuff:
      - sky
      - wall
      - ceiling
      - floor
      - ground
      - road
      - sidewalk
      - grass
      - water
      - snow
      - sand
      - beach
      - dirt
      - hill
      - mountain
      - fence
      - table
      - bed
      true_box_rate: 0.5
      width: 16
    RELABEL: false
    RENAME: {}
  DEVICE: cpu
  FPN:
    USE_RELU: false
  GROUP_NORM:
    EPSILON: 1.0e-05
    NUM_GROUPS: 32
  PRETRAINED_DETECTOR_CKPT: ''
  RELATION_ON: true
  RESNETS:
    BACKBONE_OUT_CHANNELS: 1024
    NUM_GROUPS: 1
    RES2_OUT_CHANNELS: 256
    STEM_OUT_CHANNELS: 64
    STRIDE_IN_1X1: true
    WIDTH_PER_GROUP: 64
  ROI_ATTRIBUTE_HEAD:
    ATTRIBUTE_BGFG_RATIO: 3
    ATTRIBUTE_BGFG_SAMPLE: true
    ATTRIBUTE_LOSS_WEIGHT: 0.1
    POS_WEIGHT: 5.0
    USE_BINARY_LOSS: true
  ROI_BOX_HEAD:
    MLP_HEAD_DIM: 2048
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_SCALES:
    - 0.25
    - 0.125
    - 0.0625
    - 0.03125
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 256
    BBOX_REG_WEIGHTS:
    - 10.0
    - 10.0
    - 5.0
    - 5.0
    BG_IOU_THRESHOLD: 0.3
    DETECTIONS_PER_IMG: 64
    FG_IOU_THRESHOLD: 0.1
    NMS: 0.3
    NMS_FILTER_DUPLICATES: false
    POSITIVE_FRACTION: 0.25
    POST_NMS_PER_CLS_TOPN: 300
    SCORE_THRESH: 0.0
  ROI_RELATION_HEAD:
    ADD_GTBOX_TO_PROPOSAL_IN_TRAIN: false
    BATCH_SIZE_PER_IMAGE: 384
    CAUSAL:
      CONTEXT_LAYER: motifs
      EFFECT_ANALYSIS: false
      EFFECT_TYPE: none
      FUSION_TYPE: sum
      SEPARATE_SPATIAL: false
      SPATIAL_FOR_VISION: false
    CONTEXT_DROPOUT_RATE: 0.2
    CONTEXT_HIDDEN_DIM: 512
    CONTEXT_OBJ_LAYER: 1
    CONTEXT_POOLING_DIM: 4096
    CONTEXT_REL_LAYER: 1
    DEBIAS:
      METHOD: logit_adjustment
      OPTIONS:
        tau: 0.2
    EMBED_DIM: 200
    FREQUENCY_SMOOTHING: 0.0
    LABEL_SMOOTHING_LOSS: false
    NUM_SAMPLE_PER_GT_REL: 1
    OPTIONS:
      alias_rate: 0.0
      aliases:
        airplane:
        - plane
        - jet
        - aircraft
        apple:
        - apples
        backpack: []
        banana:
        - bananas
        baseball bat:
        - bat
        baseball glove:
        - glove
        - baseball mitt
        - mitt
        bear:
        - polar bear
        bed: []
        bench: []
        bicycle:
        - bike
        bird:
        - duck
        - seagull
        - pigeon
        - goose
        - parrot
        - swan
        boat:
        - ship
        - sailboat
        - canoe
        book:
        - books
        bottle:
        - water bottle
        - wine bottle
        - beer bottle
        bowl: []
        broccoli: []
        bus:
        - school bus
        cake:
        - cupcake
        - birthday cake
        car:
        - suv
        - taxi
        - van
        - minivan
        - sedan
        - jeep
        carrot:
        - carrots
        cat:
        - kitten
        cell phone:
        - phone
        chair:
        - armchair
        - office chair
        - stool
        clock: []
        couch:
        - sofa
        cow:
        - bull
        - calf
        cup:
        - mug
        - coffee cup
        - coffee mug
        - glass
        dining table:
        - table
        dog:
        - puppy
        donut:
        - donuts
        elephant: []
        fire hydrant:
        - hydrant
        fork: []
        frisbee: []
        giraffe: []
        hair drier:
        - hair dryer
        handbag:
        - purse
        - bag
        horse:
        - pony
        hot dog: []
        keyboard: []
        kite: []
        knife: []
        laptop: []
        microwave: []
        motorcycle:
        - motorbike
        - scooter
        - dirt bike
        mouse:
        - computer mouse
        orange:
        - oranges
        oven:
        - stove
        parking meter: []
        person:
        - man
        - woman
        - boy
        - girl
        - guy
        - lady
        - child
        - baby
        - toddler
        - gentleman
        - player
        - skier
        - surfer
        - skateboarder
        - skater
        - snowboarder
        - batter
        - catcher
        - umpire
        - pitcher
        - spectator
        - pedestrian
        - biker
        - cyclist
        - driver
        - passenger
        - athlete
        - chef
        - worker
        - soccer player
        pizza:
        - pizza slice
        potted plant:
        - plant
        - houseplant
        - flower pot
        refrigerator:
        - fridge
        remote:
        - remote control
        - controller
        - wii controller
        sandwich:
        - burger
        - hamburger
        scissors: []
        sheep:
        - lamb
        sink: []
        skateboard: []
        skis:
        - ski
        snowboard: []
        spoon: []
        sports ball:
        - ball
        - tennis ball
        - soccer ball
        - baseball
        stop sign: []
        suitcase:
        - luggage
        surfboard: []
        teddy bear:
        - stuffed bear
        - stuffed animal
        tennis racket:
        - racket
        tie:
        - necktie
        toaster: []
        toilet: []
        toothbrush: []
        traffic light:
        - traffic signal
        train:
        - locomotive
        - train car
        truck:
        - fire truck
        tv:
        - television
        - monitor
        - computer monitor
        umbrella: []
        vase: []
        wine glass: []
        zebra: []
      dropout: 0
      hidden_dim: 8
      jitter: 0
      rival_score: 0.25
    POOLING_ALL_LEVELS: true
    POSITIVE_FRACTION: 0.75
    PREDICTOR: LabelGeometryPredictor
    PREDICT_USE_BIAS: true
    PREDICT_USE_VISION: true
    REQUIRE_BOX_OVERLAP: false
    TEXT_MODEL: ''
    TRANSFORMER:
      DROPOUT_RATE: 0.1
      INNER_DIM: 2048
      KEY_DIM: 64
      NUM_HEAD: 8
      OBJ_LAYER: 4
      REL_LAYER: 2
      VAL_DIM: 64
    USE_GT_BOX: false
    USE_GT_OBJECT_LABEL: false
  RPN:
    ANCHOR_SIZES:
    - 32
    - 64
    - 128
    - 256
    - 512
    ANCHOR_STRIDE:
    - 4
    - 8
    - 16
    - 32
    - 64
    ASPECT_RATIOS:
    - 0.5
    - 1.0
    - 2.0
    BATCH_SIZE_PER_IMAGE: 256
    BG_IOU_THRESHOLD: 0.3
    FG_IOU_THRESHOLD: 0.7
    FPN_POST_NMS_PER_BATCH: true
    FPN_POST_NMS_TOP_N_TEST: 2000
    FPN_POST_NMS_TOP_N_TRAIN: 2000
    MIN_SIZE: 0
    NMS_THRESH: 0.7
    POSITIVE_FRACTION: 0.5
    POST_NMS_TOP_N_TEST: 1000
    POST_NMS_TOP_N_TRAIN: 2000
    PRE_NMS_TOP_N_TEST: 6000
    PRE_NMS_TOP_N_TRAIN: 12000
    RPN_MID_CHANNEL: 512
    STRADDLE_THRESH: 0
  SYNC_BATCH_NORM: false
  VGG:
    VGG16_OUT_CHANNELS: 512
  WEIGHT: /tmp/sgg-release/open-vocab.pth
OUTPUT_DIR: stopped-fit
PREDICT:
  DETECTOR: facebook/detr-resnet-50
  DETECTOR_SIZE: 512
  MAX_PARTS: 2
  MIN_ATTRIBUTE_SCORE: 0.3
  MIN_OBJECT_SCORE: 0.25
  MIN_SCORE: 0.05
  ONE_SUBJECT:
  - wearing
  - holding
  - carrying
  - swinging
  - throwing
  - catching
  - hitting
  PARTS:
  - of
  - has
  - have
  - part of
  - head
  - face
  - hair
  - eye
  - ear
  - nose
  - mouth
  - lips
  - teeth
  - tongue
  - neck
  - arm
  - hand
  - finger
  - thumb
  - wrist
  - leg
  - foot
  - paw
  - hoof
  - tail
  - mane
  - fur
  - horn
  - tusk
  - trunk
  - beak
  - wing
  - beard
  - mustache
  - wheel
  - tire
  - window
  - windshield
  - headlight
  - door
  - roof
  - leaf
  - branch
  SHOW_FROM: 0.0
  TOP: 8
REID:
  CLASSIFIER: linear
  CROPS_PER_IDENTITY: 4
  CROP_HEIGHT: 128
  CROP_WIDTH: 64
  ERASE_PROB_TRAIN: 0.5
  HEAD_LR_FACTOR: 1.0
  LABEL_SMOOTHING: 0.1
  LAST_STRIDE: 1
  MAX_SHIFT: 5
  MEMORY:
    LOSS_FRACTION: 0.3
    MOMENTUM_PER_EPOCH: 0.01
    NEIGHBOURS: 6
    NEIGHBOURS_FROM_EPOCH: 5
    TEMPERATURE: 0.05
  PARTIAL_FC:
    ANGULAR: false
    MARGIN: 0.4
    SAMPLE_RATE: 0.1
    SCALE: 64.0
  PROJECTION: 0
  TIME_WINDOW: 0.0
  TRIPLET_MARGIN: 0.3
  TRIPLET_NORMALISED: false
  TRIPLET_WEIGHT: 1.0
RETRIEVAL:
  EMBED_DIM: 512
  GALLERY_SIZES:
  - 1000
  - 5000
  LOSS: triplet
  MIN_OBJECT_SCORE: 0.1
  MIN_RELATION_SCORE: null
  RANK_BY: both
  TEST_IMAGES: 5000
  VAL_IMAGES: 1000
SEED: 0
SOLVER:
  ACCUMULATION_STEPS: 1
  BASE_LR: 0.0002
  BIAS_LR_FACTOR: 1.0
  CHECKPOINT_PERIOD: 50
  DETECTOR_GRAD_NORM_CLIP: 0.0
  GAMMA: 0.1
  GRAD_NORM_CLIP: 0.0
  IMS_PER_BATCH: 4
  KEEP_CHECKPOINTS: 1
  LOG_PERIOD: 1
  MAX_ITER: 4
  MOMENTUM: 0.9
  OPTIMIZER: AdamW
  PRE_VAL: false
  SCHEDULE:
    COOLDOWN: 1
    FACTOR: 0.5
    MAX_DECAY_STEP: 7
    PATIENCE: 2
    THRESHOLD: 0.0001
    TYPE: WarmupCosineLR
  STEPS:
  - 30000
  TIMEOUT_MINUTES: 30.0
  TO_VAL: true
  UPDATE_SCHEDULE_DURING_LOAD: false
  VAL_PERIOD: 4
  WARMUP_FACTOR: 0.1
  WARMUP_ITERS: 0
  WARMUP_METHOD: linear
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: 0.0
TASK: ''
TEST:
  CUSTUM_EVAL: false
  CUSTUM_PATH: .
  IMS_PER_BATCH: 8
  RELATION:
    IOU_THRESHOLD: 0.5
    LATER_NMS_PREDICTION_THRES: 0.3
    NMS: 0.0
    PAIRS_PER_CHUNK: 4096
    REQUIRE_OVERLAP: false
  SAVE_PREDICTIONS: true
  ZERO_SHOT_TRIPLETS: ''
