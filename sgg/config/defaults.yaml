# Every setting that has an effect, with its default.
SEED: 0  # seeds initialisation, data order, augmentation, sampling and dropout
DTYPE: float32  # float32 (TF32 off), float16 (autocast on a GPU) or bfloat16
OUTPUT_DIR: .  # the run folder
GLOVE_DIR: .  # holds glove.6B.<EMBED_DIM>d.txt, if you have it
DETECTED_SGG_DIR: .  # where TEST.CUSTUM_EVAL writes

DATASETS:
  TRAIN: []  # catalog names, or paths in any known format
  VAL: []  # validated on during training
  TEST: []  # tested on after training, and by `sgg test`
  TO_TEST: null  # train, val or test: the list that the test tools use
  HOLD_OUT: 0.0  # when TEST is empty, this share of TRAIN is tested on and not trained on
  IMAGES: ""  # the folder of photos, if it is not where the annotations say
  ENCODING: utf-8-sig  # of text files; also --encoding
  DECIMAL: null  # "." or ",", where a CSV's 1,234 may mean either; also --decimal
  VOCABULARY: ""  # a vocabulary file; by default the names come from the checkpoint or the data
  WITHOUT_PREDICATES: []  # relations that are left out of training and of the truth
  ALLOW_INVERTED_BOXES: false  # true takes a box that ends before it starts as an empty one
  DETECTIONS: []  # graph files of boxes, labels and scores that stand in for the detector's in SGDet
  VG_VAL_IMAGES: 5000  # validation images cut from the front of Visual Genome's training pool

CACHE:  # of a frozen detector's outputs, shared by every run that names the same folder
  DIR: ""  # empty is no cache
  MAPS_GB: 0.0  # the disk that feature maps may take; detections are always kept

DATALOADER:
  NUM_WORKERS: 4  # at most one a core
  SIZE_DIVISIBILITY: 0  # batches are padded to a multiple of this
  ASPECT_RATIO_GROUPING: true  # a training batch is all landscape or all portrait

INPUT:
  MIN_SIZE_TRAIN: [800]  # the shorter side; one is drawn for each image
  MAX_SIZE_TRAIN: 1333  # the limit on the longer side
  MIN_SIZE_TEST: 800  # the shorter side in a test or a prediction
  MAX_SIZE_TEST: 1333  # the limit on the longer side
  TO_BGR255: true  # blue, green, red from 0 to 255; otherwise red, green, blue from 0 to 1
  PIXEL_MEAN: [102.9801, 115.9465, 122.7717]  # taken from each channel
  PIXEL_STD: [1.0, 1.0, 1.0]  # each channel is then divided by this
  HORIZONTAL_FLIP_PROB_TRAIN: 0.5  # set 0 if predicates tell left from right
  VERTICAL_FLIP_PROB_TRAIN: 0.0  # the share of training photos that are turned upside down
  BRIGHTNESS: 0.0  # the strength of brightness jitter
  CONTRAST: 0.0  # the strength of contrast jitter
  SATURATION: 0.0  # the strength of saturation jitter
  HUE: 0.0  # the strength of hue jitter

MODEL:
  DEVICE: auto  # auto is CUDA where there is one, else the CPU
  WEIGHT: ""  # what training starts from (a checkpoint, catalog://..., hf://...), or what is tested
  PRETRAINED_DETECTOR_CKPT: ""  # the detector that relation training freezes
  RELATION_ON: false  # false trains or tests the detector alone
  ATTRIBUTE_ON: false  # also predict attributes, such as colours
  CLS_AGNOSTIC_BBOX_REG: false  # one refined box for all classes
  SYNC_BATCH_NORM: false  # the relation head's batch norms see the rows of all processes
  DETECTOR:
    NAME: FasterRCNN  # the detector's registered name
    OPTIONS: {}  # the detector's own options
    RELABEL: false  # the relation head names outside detections itself, and their scores weigh its own
    RENAME: {}  # an outside detector's class names to the data's, as in {person: man}
  BACKBONE:
    CONV_BODY: R-50-FPN  # R-<depth>-FPN, with depth 10, 18, 34, 50, 101 or 152; or VGG-16
    NORM: frozen  # frozen batch norm, or group for a backbone that starts from random weights
    FREEZE_CONV_BODY_AT: 2  # the stem and the stages before this one; none under group norm
  GROUP_NORM:
    NUM_GROUPS: 32  # of each group norm
    EPSILON: 1.0e-05  # added to its variance
  RESNETS:
    STEM_OUT_CHANNELS: 64  # the width of the stem
    RES2_OUT_CHANNELS: 256  # the width of the first stage; each later one doubles it
    NUM_GROUPS: 1  # above 1 makes a ResNeXt
    WIDTH_PER_GROUP: 64  # of the first stage's bottlenecks
    STRIDE_IN_1X1: true  # a bottleneck strides in its first layer; false strides in its 3x3
    BACKBONE_OUT_CHANNELS: 1024  # the width of the feature pyramid
  VGG:
    VGG16_OUT_CHANNELS: 512  # the width of VGG-16's one map
  FPN:
    USE_RELU: false  # a ReLU after each layer of the pyramid
  RPN:
    ANCHOR_SIZES: [32, 64, 128, 256, 512]  # a size, or a list of sizes, for each level
    ANCHOR_STRIDE: [4, 8, 16, 32, 64]  # pixels between the anchors of each level
    ASPECT_RATIOS: [0.5, 1.0, 2.0]  # height over width
    RPN_MID_CHANNEL: 512  # the width of the RPN's hidden layer
    PRE_NMS_TOP_N_TRAIN: 12000  # proposals of each level that enter NMS in training
    PRE_NMS_TOP_N_TEST: 6000  # proposals of each level that enter NMS in a test
    POST_NMS_TOP_N_TRAIN: 2000  # those of each level that stay after it
    POST_NMS_TOP_N_TEST: 1000  # those of each level that stay after it
    FPN_POST_NMS_TOP_N_TRAIN: 2000  # those of all levels together
    FPN_POST_NMS_TOP_N_TEST: 2000  # those of all levels together
    FPN_POST_NMS_PER_BATCH: true  # FPN_POST_NMS_TOP_N_TRAIN is for the whole batch
    NMS_THRESH: 0.7  # the IoU of the proposals' NMS
    MIN_SIZE: 0  # proposals with a shorter side are dropped
    FG_IOU_THRESHOLD: 0.7  # an anchor is an object from this IoU on
    BG_IOU_THRESHOLD: 0.3  # an anchor is background below this IoU
    STRADDLE_THRESH: 0  # anchors further out of the image are not trained on; -1 keeps all
    BATCH_SIZE_PER_IMAGE: 256  # anchors sampled from a training image
    POSITIVE_FRACTION: 0.5  # the most of them that are objects
  ROI_HEADS:
    FG_IOU_THRESHOLD: 0.5  # a proposal is an object from this IoU on
    BG_IOU_THRESHOLD: 0.3  # a proposal is background below this IoU
    BATCH_SIZE_PER_IMAGE: 256  # proposals sampled from a training image
    POSITIVE_FRACTION: 0.25  # the most of them that are objects
    BBOX_REG_WEIGHTS: [10.0, 10.0, 5.0, 5.0]  # scale the offsets of x, y, width and height
    SCORE_THRESH: 0.01  # a detection must score above this
    NMS: 0.3  # the IoU of NMS within a class
    POST_NMS_PER_CLS_TOPN: 300  # detections kept of each class
    DETECTIONS_PER_IMG: 256  # detections kept of an image
    NMS_FILTER_DUPLICATES: false  # keep only the best class of each proposal
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 14  # bins along each side of a pooled box
    POOLER_SCALES: [0.25, 0.125, 0.0625, 0.03125]  # of the maps that boxes are pooled from
    POOLER_SAMPLING_RATIO: 0  # samples along a bin's side; 0 follows the box's size
    MLP_HEAD_DIM: 2048  # the width of object and union features
  ROI_ATTRIBUTE_HEAD:
    ATTRIBUTE_LOSS_WEIGHT: 0.1  # in detector training
    USE_BINARY_LOSS: true  # false is a softmax over the attributes
    POS_WEIGHT: 5.0  # of the attributes that a box has, in the detector's binary loss
    ATTRIBUTE_BGFG_SAMPLE: true  # train on a sample of the negatives
    ATTRIBUTE_BGFG_RATIO: 3  # negatives for each positive
  ROI_RELATION_HEAD:
    PREDICTOR: MotifPredictor  # the relation head's registered name
    OPTIONS: {}  # the head's own options, for those that have no key of their own
    USE_GT_BOX: true  # false is SGDet
    USE_GT_OBJECT_LABEL: false  # with USE_GT_BOX, true is PredCls and false is SGCls
    EMBED_DIM: 200  # the width of word vectors
    TEXT_MODEL: ""  # a hub text model that gives word vectors when there is no GloVe file
    CONTEXT_HIDDEN_DIM: 512  # the width of an object's context
    CONTEXT_POOLING_DIM: 4096  # the width of a pair's features
    CONTEXT_OBJ_LAYER: 1  # recurrent layers of the object context
    CONTEXT_REL_LAYER: 1  # recurrent layers of the edge context
    CONTEXT_DROPOUT_RATE: 0.2  # in the contexts
    POOLING_ALL_LEVELS: true  # pool union boxes from every pyramid level
    PREDICT_USE_VISION: true  # use the appearance of a pair's union box
    PREDICT_USE_BIAS: true  # add the frequency table's logits
    FREQUENCY_SMOOTHING: 0.0  # imaginary pairs added to each row of the frequency table
    LABEL_SMOOTHING_LOSS: false  # smooth the predicate loss, as the original does
    BATCH_SIZE_PER_IMAGE: 64  # pairs sampled from a training image
    POSITIVE_FRACTION: 0.25  # the most of them that have a relation
    NUM_SAMPLE_PER_GT_REL: 4  # in SGDet, the most pairs that stand for one true relation
    REQUIRE_BOX_OVERLAP: true  # SGDet trains only on pairs that overlap
    ADD_GTBOX_TO_PROPOSAL_IN_TRAIN: false  # true boxes join the proposals, in detector training too
    DEBIAS:
      METHOD: none  # the debiasing method's registered name
      OPTIONS: {}  # the method's own options
    TRANSFORMER:
      OBJ_LAYER: 4  # layers of the object context
      REL_LAYER: 2  # layers of the edge context
      NUM_HEAD: 8  # attention heads
      KEY_DIM: 64  # the width of a head's keys
      VAL_DIM: 64  # the width of a head's values
      INNER_DIM: 2048  # the width of the feed-forward layers
      DROPOUT_RATE: 0.1  # in each layer
    CAUSAL:
      CONTEXT_LAYER: motifs  # motifs, vctree or vtranse
      FUSION_TYPE: sum  # sum or gate
      EFFECT_TYPE: none  # none, TDE, NIE or TE; acts at test time
      EFFECT_ANALYSIS: false  # the original's checkpoint must hold the mean features
      SPATIAL_FOR_VISION: false  # multiply a pair's context by an embedding of its boxes
      SEPARATE_SPATIAL: false  # keep a pair's layout apart from its union's appearance

SOLVER:
  OPTIMIZER: SGD  # SGD or AdamW
  IMS_PER_BATCH: 16  # of all processes together
  ACCUMULATION_STEPS: 1  # each process takes its share of a batch in this many parts
  BASE_LR: 0.002  # for one image: the rate is this times IMS_PER_BATCH
  BIAS_LR_FACTOR: 2.0  # multiplies the rate of biases
  MOMENTUM: 0.9  # of SGD
  WEIGHT_DECAY: 0.0005  # of all but biases
  WEIGHT_DECAY_BIAS: 0.0  # of biases
  GRAD_NORM_CLIP: 5.0  # the largest gradient norm in relation training; 0 is no limit
  DETECTOR_GRAD_NORM_CLIP: 0.0  # the same in detector training
  MAX_ITER: 40000  # training steps
  WARMUP_ITERS: 500  # steps of warm-up
  WARMUP_FACTOR: 0.3333333333333333  # the share of the rate that warm-up begins with
  WARMUP_METHOD: linear  # linear or constant
  STEPS: [30000]  # where WarmupMultiStepLR multiplies the rate by GAMMA
  GAMMA: 0.1  # see STEPS
  SCHEDULE:
    TYPE: WarmupMultiStepLR  # or WarmupReduceLROnPlateau, or WarmupCosineLR
    PATIENCE: 2  # validations without a gain before the plateau schedule lowers the rate
    THRESHOLD: 0.0001  # the least rise of the validation score that is a gain
    COOLDOWN: 1  # validations that do not count after a reduction
    FACTOR: 0.5  # each reduction multiplies the rate by this
    MAX_DECAY_STEP: 7  # training stops at this many reductions
  TO_VAL: true  # validate during training
  PRE_VAL: true  # validate once before the first step
  VAL_PERIOD: 2500  # steps between validations
  LOG_PERIOD: 200  # steps between lines of the log
  CHECKPOINT_PERIOD: 2500  # steps between checkpoints
  KEEP_CHECKPOINTS: 3  # numbered checkpoints to keep; 0 keeps all
  UPDATE_SCHEDULE_DURING_LOAD: false  # lets a resumed run take changed SOLVER settings
  TIMEOUT_MINUTES: 30.0  # how long a training step waits for the other processes

TEST:
  IMS_PER_BATCH: 8  # of all processes together
  SAVE_PREDICTIONS: true  # false writes only metrics.json, and no predictions.jsonl
  ZERO_SHOT_TRIPLETS: ""  # a fixed zero-shot list; by default it is derived from DATASETS.TRAIN
  CUSTUM_EVAL: false  # write custom_prediction.json for the photos of CUSTUM_PATH
  CUSTUM_PATH: .  # a folder, or a JSON list of paths
  RELATION:
    IOU_THRESHOLD: 0.5  # the least IoU of a hit
    LATER_NMS_PREDICTION_THRES: 0.3  # in SGDet, boxes that overlap this much get different labels
    REQUIRE_OVERLAP: true  # SGDet scores only pairs that overlap
    NMS: 0.0  # above 0, the IoU at which duplicate pairs must take different predicates
    PAIRS_PER_CHUNK: 512  # bounds memory, and changes no result

PREDICT:  # the defaults of `sgg predict` and `sgg.load` for detections, and not for given boxes
  DETECTOR: facebook/detr-resnet-50  # finds the objects for a model that reads no pixels and takes any label
  DETECTOR_SIZE: 512  # the shorter side at which that detector sees a photo; null is its own
  MIN_SCORE: 0.0  # the least score of a triplet that is kept; also --min-score
  MIN_OBJECT_SCORE: null  # the least score of an object; null is the detector's own; also --min-object-score
  SHOW_FROM: 0.0  # the least score of a triplet that `sgg predict` lists or draws; also --show-from
  MIN_ATTRIBUTE_SCORE: 0.5  # an attribute must score above this, on given boxes too; also --min-attribute-score
  TOP: 100  # the most triplets of a photo, unless --top or --min-score is given
  MAX_PARTS: null  # the most triplets of a photo that only name a part; null is no limit; also --max-parts
  PARTS: []  # the labels and predicates that make a triplet such, as in "leg of elephant"
