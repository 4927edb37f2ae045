# The starter's relation head, over labels and boxes. It opens no photo, and trains in minutes on
# one core, on any graph file:
#   sgg train --config-file configs/starter.yaml DATASETS.TRAIN gqa/graphs.jsonl
OUTPUT_DIR: ./output/starter
DATASETS:
  HOLD_OUT: 0.05  # unless DATASETS.TEST is given
  WITHOUT_PREDICATES: [to the left of, to the right of]
  ALLOW_INVERTED_BOXES: true  # GQA has a few inverted boxes
DATALOADER:
  NUM_WORKERS: 0
MODEL:
  RELATION_ON: true
  ROI_RELATION_HEAD:
    PREDICTOR: LabelGeometryPredictor
    USE_GT_BOX: true
    USE_GT_OBJECT_LABEL: true
    BATCH_SIZE_PER_IMAGE: 48
    POSITIVE_FRACTION: 0.75
    OPTIONS:
      hidden_dim: 224
      dropout: 0.3
      jitter: 0.05
      # COCO's 80 classes as the detector spells them, each with the GQA labels that it covers.
      aliases:
        person: [man, woman, boy, girl, guy, lady, child, baby, toddler, gentleman, player, skier,
          surfer, skateboarder, skater, snowboarder, batter, catcher, umpire, pitcher, spectator,
          pedestrian, biker, cyclist, driver, passenger, athlete, chef, worker, soccer player]
        bicycle: [bike]
        car: [suv, taxi, van, minivan, sedan, jeep]
        motorcycle: [motorbike, scooter, dirt bike]
        airplane: [plane, jet, aircraft]
        bus: [school bus]
        train: [locomotive, train car]
        truck: [fire truck]
        boat: [ship, sailboat, canoe]
        traffic light: [traffic signal]
        fire hydrant: [hydrant]
        stop sign: []
        parking meter: []
        bench: []
        bird: [duck, seagull, pigeon, goose, parrot, swan]
        cat: [kitten]
        dog: [puppy]
        horse: [pony]
        sheep: [lamb]
        cow: [bull, calf]
        elephant: []
        bear: [polar bear]
        zebra: []
        giraffe: []
        backpack: []
        umbrella: []
        handbag: [purse, bag]
        tie: [necktie]
        suitcase: [luggage]
        frisbee: []
        skis: [ski]
        snowboard: []
        sports ball: [ball, tennis ball, soccer ball, baseball]
        kite: []
        baseball bat: [bat]
        baseball glove: [glove, baseball mitt, mitt]
        skateboard: []
        surfboard: []
        tennis racket: [racket]
        bottle: [water bottle, wine bottle, beer bottle]
        wine glass: []
        cup: [mug, coffee cup, coffee mug, glass]
        fork: []
        knife: []
        spoon: []
        bowl: []
        banana: [bananas]
        apple: [apples]
        sandwich: [burger, hamburger]
        orange: [oranges]
        broccoli: []
        carrot: [carrots]
        hot dog: []
        pizza: [pizza slice]
        donut: [donuts]
        cake: [cupcake, birthday cake]
        chair: [armchair, office chair, stool]
        couch: [sofa]
        potted plant: [plant, houseplant, flower pot]
        bed: []
        dining table: [table]
        toilet: []
        tv: [television, monitor, computer monitor]
        laptop: []
        mouse: [computer mouse]
        remote: [remote control, controller, wii controller]
        keyboard: []
        cell phone: [phone]
        microwave: []
        oven: [stove]
        toaster: []
        sink: []
        refrigerator: [fridge]
        book: [books]
        clock: []
        vase: []
        scissors: []
        teddy bear: [stuffed bear, stuffed animal]
        hair drier: [hair dryer]
        toothbrush: []
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 32
  BASE_LR: 0.0001
  BIAS_LR_FACTOR: 1.0
  WEIGHT_DECAY: 0.25
  MAX_ITER: 2400
  WARMUP_ITERS: 100
  WARMUP_FACTOR: 0.1
  SCHEDULE:
    TYPE: WarmupCosineLR
  PRE_VAL: false
  CHECKPOINT_PERIOD: 800
  KEEP_CHECKPOINTS: 1
TEST:
  RELATION:
    PAIRS_PER_CHUNK: 4096
PREDICT:  # the shipped starter reads this section from here
  DETECTOR: facebook/detr-resnet-50
  DETECTOR_SIZE: 512  # DETR was trained from 480 to 800 pixels. Its usual 800 is slow without a GPU.
  SHOW_FROM: 0.05  # below this score, the starter's triplets are mostly wrong
