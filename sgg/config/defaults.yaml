# Every setting that has an effect, as `KEY: default  # [role] meaning`. See roles.py for the roles.
TASK: ""  # [model] what `sgg train` trains: detection, relation, reid or retrieval; by default what MODEL.RELATION_ON implies
SEED: 0  # [training] seeds initialisation, data order, augmentation, sampling and dropout
DTYPE: float32  # [model] float32 (TF32 off), float16 (autocast on a GPU) or bfloat16
OUTPUT_DIR: .  # [runtime] the run folder
GLOVE_DIR: .  # [training] holds glove.6B.<EMBED_DIM>d.txt, if you have it
DETECTED_SGG_DIR: .  # [runtime] where TEST.CUSTUM_EVAL writes

DATASETS:
  TRAIN: []  # [data] catalog names, or paths in any known format
  VAL: []  # [data] validated on during training
  TEST: []  # [data] tested on after training, and by `sgg test`
  UNLABELLED: []  # [data] in re-identification, crops that train the exemplar memory, whatever identities they have
  TO_TEST: null  # [data] train, val or test: the list that the test tools use
  HOLD_OUT: 0.0  # [data] when TEST is empty, this share of TRAIN is tested on and not trained on
  IMAGES: ""  # [data] the folder of images, if it is not where the annotations say
  ENCODING: utf-8-sig  # [data] of text files; also --encoding
  DECIMAL: null  # [data] "." or ",", where a CSV's 1,234 may mean either; also --decimal
  VOCABULARY: ""  # [data] a vocabulary file; by default the names come from the checkpoint or the data
  WITHOUT_PREDICATES: []  # [data] relations that are left out of training and of the ground truth
  ALLOW_INVERTED_BOXES: false  # [data] true takes a box that ends before it starts as an empty one
  DETECTIONS: []  # [data] graph files of boxes, labels and scores that stand in for the detector's in SGDet
  CAPTIONS: ""  # [data] for retrieval, a file of ids and texts; by default vg_capgraphs_anno.json beside Visual Genome
  VG_VAL_IMAGES: 5000  # [data] validation images cut from the front of Visual Genome's training pool

CACHE:  # of a frozen detector's outputs, shared by every run that names the same folder
  DIR: ""  # [runtime] empty is no cache
  MAPS_GB: 0.0  # [runtime] the disk that feature maps may take; detections are always kept

DATALOADER:
  NUM_WORKERS: 4  # [runtime] at most one a core
  SIZE_DIVISIBILITY: 0  # [model] batches are padded to a multiple of this
  ASPECT_RATIO_GROUPING: true  # [training] a training batch is all landscape or all portrait

INPUT:
  MIN_SIZE_TRAIN: [800]  # [training] the shorter side; one is sampled for each image
  MAX_SIZE_TRAIN: 1333  # [training] the limit on the longer side
  MIN_SIZE_TEST: 800  # [testing] the shorter side in a test or a prediction
  MAX_SIZE_TEST: 1333  # [testing] the limit on the longer side
  TO_BGR255: true  # [detector] blue, green, red from 0 to 255; otherwise red, green, blue from 0 to 1
  PIXEL_MEAN: [102.9801, 115.9465, 122.7717]  # [detector] subtracted from each channel
  PIXEL_STD: [1.0, 1.0, 1.0]  # [detector] each channel is then divided by this
  HORIZONTAL_FLIP_PROB_TRAIN: 0.5  # [training] set 0 if predicates tell left from right
  VERTICAL_FLIP_PROB_TRAIN: 0.0  # [training] the share of training images that are flipped vertically
  BRIGHTNESS: 0.0  # [training] the strength of brightness jitter
  CONTRAST: 0.0  # [training] the strength of contrast jitter
  SATURATION: 0.0  # [training] the strength of saturation jitter
  HUE: 0.0  # [training] the strength of hue jitter

MODEL:
  DEVICE: auto  # [runtime] auto is CUDA where there is one, else the CPU
  WEIGHT: ""  # [training] what training starts from (a checkpoint, catalog://..., hf://...), or what is tested
  PRETRAINED_DETECTOR_CKPT: ""  # [training] the detector that relation training freezes
  RELATION_ON: false  # [model] false trains or tests the detector alone
  ATTRIBUTE_ON: false  # [detector] also predict attributes, such as colours
  CLS_AGNOSTIC_BBOX_REG: false  # [detector] one refined box for all classes
  SYNC_BATCH_NORM: false  # [training] the batch norms that are trained see the rows of all processes
  DETECTOR:
    NAME: FasterRCNN  # [detector] the detector's registered name
    OPTIONS: {}  # [detector] the detector's own options
    RELABEL: false  # [detector] the relation head classifies external detections itself, and their scores weigh its own
    RENAME: {}  # [detector] an external detector's class names to the data's, as in {person: man}
  BACKBONE:
    CONV_BODY: R-50-FPN  # [detector] R-<depth>-FPN, with depth 10, 18, 34, 50, 101 or 152; or VGG-16
    NORM: frozen  # [detector] frozen batch norm, or group for a backbone that starts from random weights
    FREEZE_CONV_BODY_AT: 2  # [detector] the stem and the stages before this one; none under group norm
  GROUP_NORM:
    NUM_GROUPS: 32  # [detector] of each group norm
    EPSILON: 1.0e-05  # [detector] added to its variance
  RESNETS:
    STEM_OUT_CHANNELS: 64  # [detector] the width of the stem
    RES2_OUT_CHANNELS: 256  # [detector] the width of the first stage; each later one doubles it
    NUM_GROUPS: 1  # [detector] above 1 makes a ResNeXt
    WIDTH_PER_GROUP: 64  # [detector] of the first stage's bottlenecks
    STRIDE_IN_1X1: true  # [detector] a bottleneck strides in its first layer; false strides in its 3x3
    BACKBONE_OUT_CHANNELS: 1024  # [detector] the width of the feature pyramid
  VGG:
    VGG16_OUT_CHANNELS: 512  # [detector] the width of VGG-16's one map
  FPN:
    USE_RELU: false  # [detector] a ReLU after each layer of the pyramid
  RPN:
    ANCHOR_SIZES: [32, 64, 128, 256, 512]  # [detector] a size, or a list of sizes, for each level
    ANCHOR_STRIDE: [4, 8, 16, 32, 64]  # [detector] pixels between the anchors of each level
    ASPECT_RATIOS: [0.5, 1.0, 2.0]  # [detector] height over width
    RPN_MID_CHANNEL: 512  # [detector] the width of the RPN's hidden layer
    PRE_NMS_TOP_N_TRAIN: 12000  # [detector] proposals of each level that enter NMS in training
    PRE_NMS_TOP_N_TEST: 6000  # [detector] proposals of each level that enter NMS in a test
    POST_NMS_TOP_N_TRAIN: 2000  # [detector] proposals of each level kept after NMS in training
    POST_NMS_TOP_N_TEST: 1000  # [detector] proposals of each level kept after NMS in a test
    FPN_POST_NMS_TOP_N_TRAIN: 2000  # [detector] proposals of all levels together in training
    FPN_POST_NMS_TOP_N_TEST: 2000  # [detector] proposals of all levels together in a test
    FPN_POST_NMS_PER_BATCH: true  # [detector] FPN_POST_NMS_TOP_N_TRAIN is for the whole batch
    NMS_THRESH: 0.7  # [detector] the IoU of the proposals' NMS
    MIN_SIZE: 0  # [detector] proposals with a shorter side are dropped
    FG_IOU_THRESHOLD: 0.7  # [detector] an anchor is an object from this IoU on
    BG_IOU_THRESHOLD: 0.3  # [detector] an anchor is background below this IoU
    STRADDLE_THRESH: 0  # [detector] anchors further out of the image are not trained on; -1 keeps all
    BATCH_SIZE_PER_IMAGE: 256  # [detector] anchors sampled from a training image
    POSITIVE_FRACTION: 0.5  # [detector] the largest share of them that are objects
  ROI_HEADS:
    FG_IOU_THRESHOLD: 0.5  # [detector] a proposal is an object from this IoU on
    BG_IOU_THRESHOLD: 0.3  # [detector] a proposal is background below this IoU
    BATCH_SIZE_PER_IMAGE: 256  # [detector] proposals sampled from a training image
    POSITIVE_FRACTION: 0.25  # [detector] the largest share of them that are objects
    BBOX_REG_WEIGHTS: [10.0, 10.0, 5.0, 5.0]  # [detector] scale the offsets of x, y, width and height
    SCORE_THRESH: 0.01  # [detector] a detection must score above this
    NMS: 0.3  # [detector] the IoU of NMS within a class
    POST_NMS_PER_CLS_TOPN: 300  # [detector] detections kept of each class
    DETECTIONS_PER_IMG: 256  # [detector] detections kept of an image
    NMS_FILTER_DUPLICATES: false  # [detector] keep only the best class of each proposal
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 14  # [detector] bins along each side of a pooled box
    POOLER_SCALES: [0.25, 0.125, 0.0625, 0.03125]  # [detector] of the maps that boxes are pooled from
    POOLER_SAMPLING_RATIO: 0  # [detector] samples along a bin's side; 0 follows the box's size
    MLP_HEAD_DIM: 2048  # [detector] the width of object and union features
  ROI_ATTRIBUTE_HEAD:
    ATTRIBUTE_LOSS_WEIGHT: 0.1  # [training] in detector training
    USE_BINARY_LOSS: true  # [detector] false is a softmax over the attributes
    POS_WEIGHT: 5.0  # [training] of the attributes that a box has, in the detector's binary loss
    ATTRIBUTE_BGFG_SAMPLE: true  # [training] train on a sample of the negatives
    ATTRIBUTE_BGFG_RATIO: 3  # [training] negatives for each positive
  ROI_RELATION_HEAD:
    PREDICTOR: MotifPredictor  # [model] the relation head's registered name
    OPTIONS: {}  # [model] the head's own options, for those that have no key of their own
    USE_GT_BOX: true  # [model] false is SGDet
    USE_GT_OBJECT_LABEL: false  # [model] with USE_GT_BOX, true is PredCls and false is SGCls
    EMBED_DIM: 200  # [model] the width of word vectors
    TEXT_MODEL: ""  # [training] a hub text model that gives word vectors when there is no GloVe file
    CONTEXT_HIDDEN_DIM: 512  # [model] the width of an object's context
    CONTEXT_POOLING_DIM: 4096  # [model] the width of a pair's features
    CONTEXT_OBJ_LAYER: 1  # [model] recurrent layers of the object context
    CONTEXT_REL_LAYER: 1  # [model] recurrent layers of the edge context
    CONTEXT_DROPOUT_RATE: 0.2  # [training] in the contexts
    POOLING_ALL_LEVELS: true  # [model] pool union boxes from every pyramid level
    PREDICT_USE_VISION: true  # [model] use the appearance of a pair's union box
    PREDICT_USE_BIAS: true  # [model] add the frequency table's logits
    FREQUENCY_SMOOTHING: 0.0  # [training] pseudo-counts added to each row of the frequency table
    LABEL_SMOOTHING_LOSS: false  # [training] smooth the predicate loss, as the original does
    BATCH_SIZE_PER_IMAGE: 64  # [training] pairs sampled from a training image
    POSITIVE_FRACTION: 0.25  # [training] the largest share of them that have a relation
    NUM_SAMPLE_PER_GT_REL: 4  # [training] in SGDet, the maximum number of pairs sampled for one ground-truth relation
    REQUIRE_BOX_OVERLAP: true  # [training] SGDet trains only on pairs that overlap
    ADD_GTBOX_TO_PROPOSAL_IN_TRAIN: false  # [detector] ground-truth boxes join the proposals, in detector training too
    DEBIAS:
      METHOD: none  # [model] the debiasing method's registered name
      OPTIONS: {}  # [model] the method's own options
    TRANSFORMER:
      OBJ_LAYER: 4  # [model] layers of the object context
      REL_LAYER: 2  # [model] layers of the edge context
      NUM_HEAD: 8  # [model] attention heads
      KEY_DIM: 64  # [model] the width of a head's keys
      VAL_DIM: 64  # [model] the width of a head's values
      INNER_DIM: 2048  # [model] the width of the feed-forward layers
      DROPOUT_RATE: 0.1  # [training] in each layer
    CAUSAL:
      CONTEXT_LAYER: motifs  # [model] motifs, vctree or vtranse
      FUSION_TYPE: sum  # [model] sum or gate
      EFFECT_TYPE: none  # [testing] none, TDE, NIE or TE; acts at test time
      EFFECT_ANALYSIS: false  # [model] the original's checkpoint must hold the mean features
      SPATIAL_FOR_VISION: false  # [model] multiply a pair's context by an embedding of its boxes
      SEPARATE_SPATIAL: false  # [model] keep a pair's layout apart from its union's appearance

SOLVER:
  OPTIMIZER: SGD  # [training] SGD or AdamW
  IMS_PER_BATCH: 16  # [training] of all processes together
  ACCUMULATION_STEPS: 1  # [runtime] each process takes its share of a batch in this many parts
  BASE_LR: 0.002  # [training] for one image: the learning rate is this times IMS_PER_BATCH
  BIAS_LR_FACTOR: 2.0  # [training] multiplies the learning rate of biases
  MOMENTUM: 0.9  # [training] of SGD
  WEIGHT_DECAY: 0.0005  # [training] of all but biases
  WEIGHT_DECAY_BIAS: 0.0  # [training] of biases
  GRAD_NORM_CLIP: 5.0  # [training] the largest gradient norm in relation training; 0 is no limit
  DETECTOR_GRAD_NORM_CLIP: 0.0  # [training] the same in detector training
  MAX_ITER: 40000  # [training] training steps
  WARMUP_ITERS: 500  # [training] steps of warm-up
  WARMUP_FACTOR: 0.3333333333333333  # [training] the share of the learning rate that warm-up begins with
  WARMUP_METHOD: linear  # [training] linear or constant
  STEPS: [30000]  # [training] where WarmupMultiStepLR multiplies the learning rate by GAMMA
  GAMMA: 0.1  # [training] see STEPS
  SCHEDULE:
    TYPE: WarmupMultiStepLR  # [training] or WarmupReduceLROnPlateau, or WarmupCosineLR
    PATIENCE: 2  # [training] validations without a gain before the plateau schedule lowers the learning rate
    THRESHOLD: 0.0001  # [training] the minimum rise in the validation score that is a gain
    COOLDOWN: 1  # [training] validations that do not count after a reduction
    FACTOR: 0.5  # [training] each reduction multiplies the learning rate by this
    MAX_DECAY_STEP: 7  # [training] training stops at this many reductions
  TO_VAL: true  # [training] validate during training
  PRE_VAL: true  # [training] validate once before the first step
  VAL_PERIOD: 2500  # [training] steps between validations
  LOG_PERIOD: 200  # [runtime] steps between lines of the log
  CHECKPOINT_PERIOD: 2500  # [runtime] steps between checkpoints
  KEEP_CHECKPOINTS: 3  # [runtime] numbered checkpoints to keep; 0 keeps all
  UPDATE_SCHEDULE_DURING_LOAD: false  # [training] lets a resumed run take changed SOLVER settings
  TIMEOUT_MINUTES: 30.0  # [runtime] how long a training step waits for the other processes

REID:  # re-identification
  CROP_HEIGHT: 128  # [model] crops are resized to this many rows
  CROP_WIDTH: 64  # [model] and to this many columns
  LAST_STRIDE: 1  # [model] of the ResNet's last stage, 1 or 2
  PROJECTION: 0  # [model] the width of a linear layer after pooling, and so of an embedding; 0 is no such layer
  HEAD_LR_FACTOR: 1.0  # [training] multiplies the learning rate of the layers after the ResNet
  CROPS_PER_IDENTITY: 4  # [training] K, in a batch of P identities with K crops each
  MAX_SHIFT: 5  # [training] a training crop moves by up to this many pixels along each axis
  ERASE_PROB_TRAIN: 0.5  # [training] the share of training crops in which a rectangle is erased
  CLASSIFIER: linear  # [training] gives the identity loss: linear, or partial_fc for very many identities
  LABEL_SMOOTHING: 0.1  # [training] of the linear classifier's targets
  TRIPLET_MARGIN: 0.3  # [training] of the batch-hard triplet loss
  TRIPLET_WEIGHT: 1.0  # [training] multiplies that loss; 0 leaves it out
  TRIPLET_NORMALISED: false  # [training] true takes it of the unit embeddings, and not of the features before the last norm
  TIME_WINDOW: 0.0  # [testing] a track's crops less than this many seconds apart do not count as matches
  PARTIAL_FC:
    SAMPLE_RATE: 0.1  # [training] the share of the centres that a step uses and updates
    SCALE: 64.0  # [training] multiplies the cosines
    MARGIN: 0.4  # [training] is taken from the true centre's cosine (CosFace)
    ANGULAR: false  # [training] true adds the margin to the angle instead (ArcFace)
  MEMORY:
    LOSS_FRACTION: 0.3  # [training] the memory's share of the loss, beside labelled crops
    TEMPERATURE: 0.05  # [training] divides the cosines
    MOMENTUM_PER_EPOCH: 0.01  # [training] times the epoch, the share of a row that an update keeps, up to 0.6
    NEIGHBOURS: 6  # [training] this many of a crop's nearest rows are its targets too
    NEIGHBOURS_FROM_EPOCH: 5  # [training] the first epoch in which they are, counted from 0

TEST:
  IMS_PER_BATCH: 8  # [runtime] of all processes together
  SAVE_PREDICTIONS: true  # [runtime] false writes only metrics.json, and no predictions.jsonl
  ZERO_SHOT_TRIPLETS: ""  # [testing] a fixed zero-shot list; by default it is derived from DATASETS.TRAIN
  CUSTUM_EVAL: false  # [testing] write custom_prediction.json for the images of CUSTUM_PATH
  CUSTUM_PATH: .  # [testing] a folder, or a JSON list of paths
  RELATION:
    IOU_THRESHOLD: 0.5  # [testing] the minimum IoU of a match
    LATER_NMS_PREDICTION_THRES: 0.3  # [testing] in SGDet, boxes that overlap this much get different labels
    REQUIRE_OVERLAP: true  # [testing] SGDet scores only pairs that overlap
    NMS: 0.0  # [testing] above 0, the IoU at which duplicate pairs must take different predicates
    PAIRS_PER_CHUNK: 512  # [runtime] bounds memory, and changes no result; a GPU takes 16 times as many if they need no union features

PREDICT:  # the defaults of `sgg predict` and `sgg.load` for detections, and not for given boxes
  DETECTOR: ""  # [predict] finds the objects for a model that reads no pixels and takes any label; "" is the head's default, which is DETR for LabelGeometryPredictor
  DETECTOR_SIZE: 512  # [predict] the shorter side at which that detector sees an image; null is its own
  MIN_SCORE: 0.0  # [predict] the minimum score of a triplet that is kept; also --min-score
  MIN_OBJECT_SCORE: null  # [predict] the minimum score of an object; null is the detector's own; also --min-object-score
  SHOW_FROM: 0.0  # [predict] the minimum score of a triplet that `sgg predict` lists or draws; also --show-from
  MIN_ATTRIBUTE_SCORE: 0.5  # [predict] an attribute must score above this, on given boxes too; also --min-attribute-score
  TOP: 100  # [predict] the maximum number of triplets of an image, unless --top or --min-score is given
  MAX_PARTS: null  # [predict] the maximum number of triplets of an image that only name a part; null is no limit; also --max-parts
  PARTS: []  # [predict] the labels and predicates that mark a triplet as naming a part, as in "leg of elephant"
  ONE_SUBJECT: []  # [predict] verbs that only one subject does to an object, as with "wearing"; --min-score 0 lifts this

RETRIEVAL:  # for TASK retrieval, where the lengths and periods of SOLVER count epochs, except LOG_PERIOD
  EMBED_DIM: 512  # [model] the width of the embeddings; a code is twice as wide
  LOSS: triplet  # [training] triplet, as published, or contrastive, which needs far fewer captions
  MIN_OBJECT_SCORE: 0.1  # [model] the model sees the objects that score at least this
  MIN_RELATION_SCORE: null  # [model] the minimum score of a pair's best predicate; null asks that it beat the background
  TEST_IMAGES: 5000  # [data] this many images with captions, from the front of DATASETS.TEST, are tested on
  VAL_IMAGES: 1000  # [data] the next ones validate, and all others train
  GALLERY_SIZES: [1000, 5000]  # [testing] each gallery is that many test images, from the front
  RANK_BY: both  # [testing] model, search or both
