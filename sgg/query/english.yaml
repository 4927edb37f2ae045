# The words and rules by which a query is read. The lists are model-labelled.
# A list is a text of words, and _ joins the words of a phrase. The gallery page embeds this file,
# so a pattern must mean the same in Python and in JavaScript.

# A word, or a mark. A dot or an apostrophe inside a word belongs to it.
token: |-
  's(?![a-z])|(?<=s)'(?= [a-z])|[,;&]|\.(?![^ ])|(?:[^ _,;&.:?!"“”()']|\.(?=[^ ,;.])|(?<=[a-z])'(?!s(?![a-z]))(?=[a-z]))+

# Each word gets a tag of one character. These are the tags of the closed classes.
tags:
  D: a an another other some any several many few each every both all one various multiple
    a_few a_single single
  T: the this these those the_same
  Z: his its their my our your
  z: her  # Z or R
  X: "'s '"
  R: him them itself himself herself themselves
  O: each_other one_another
  I: he she they
  i: it  # I or R
  B: am is are was were be been being will would do does did
  H: has have had
  C: and & as_well_as plus
  ",": ","
  ".": . ; while whilst as when but
  W: who which whose
  w: that  # W or T
  Y: to  # P, or the mark of an infinitive
  P: about above across across_from adjacent_to after against ahead_of along along_with alongside
    amid among amongst around at atop away_from before behind below beneath beside besides between
    beyond by close_to down during for from in in_between inside inside_of into near near_to nearby
    next_to of off off_of on onto opposite out out_of outside outside_of over past than through
    throughout toward towards under underneath up upon with within full_of part_of left_of right_of
  # Left out.
  "-": there here there's very really quite just also too still currently now together almost
    partially partly slightly mostly directly about_to ready_to trying_to
    getting_ready_to preparing_to going_to attempting_to can_be_seen lots_of lot_of group_of
    groups_of pair_of pairs_of couple_of bunch_of bunches_of herd_of flock_of crowd_of set_of
    row_of rows_of pile_of piles_of stack_of piece_of pieces_of slice_of slices_of patch_of
    patches_of body_of variety_of assortment_of cluster_of section_of kind_of type_of please - -- ->
    quickly slowly happily carefully gently casually neatly closely tightly peacefully completely
    fully brightly nicely freshly
  # A graph does not say what is absent, so these are refused.
  "!": no not never without nobody nothing none neither nor except isn't aren't wasn't weren't
    doesn't don't didn't hasn't haven't or

# "on the back of" is one preposition: one of `before`, perhaps "the", a place, and "of".
places:
  before: on in at to along near by
  words: top front back side sides bottom edge middle center centre end corner base rear left right
    left_side right_side other_side both_sides either_side

# What a query may begin with, in this order. It is left out.
opening: |-
  ^((find|show|show me|find me|search for|look for) )?((this|these|that|it) (is|are|'s) )?((a|an|the|all|any) )?(black and white )?(photo|photograph|picture|image|scene|view|shot|close up|close-up|closeup)s? (of|with|where|showing|in which|that show) |^(show me |find me |find |search for )?frames? (with|where|showing|in which) |^(show me|find me|find|search for) |^(this|these|that|it|there|here) (is|are|was|were|'s)( |$)

counts: {two: 2, three: 3, four: 4, five: 5, six: 6, seven: 7, eight: 8, nine: 9, ten: 10}
pronouns: {he: man, she: woman, they: person}  # where nobody has been named

# An open-class word is a noun (N; U if plural; M for a person), an adjective (A; L if it is a
# noun too), a verb (F; V, or S with its -s, if it is a noun too) or a participle (G with -ing, J
# if that is a noun too; E otherwise). Q is a count. The rules then decide by the neighbours, one
# rule after another and from left to right: [before, tags, after, new tag].
rules:
  - ["[NUMLVSJ],?", w, "", W]
  - ["", w, "", T]
  - ["[NUMLVSJA],[FGEHPVSJ]+", ",", "[DTALNUMVSJ]", D]  # "man, riding, horse"
  - ["", z, "[ALNUMVSQJ]", Z]
  - ["[PYFGEHVS]", zi, "", R]
  - ["", i, "", I]
  - ["", z, "", Z]
  - ["", Y, "F|V[DTZ]", "-"]
  - ["", Y, "", P]
  - ["", H, "B|E[DTZQP]", B]
  - ["", H, "", F]
  - ["B", J, "[DTZQPALNUM]", G]
  - ["[MI]C?", J, "[DTZQALNUM]", G]
  - ["[NUL]", J, "[DTZALNUM]", G]
  - ["(^|[DTZXQAP.])", FVS, "", N]
  - ["[WI]", VS, "", F]
  - ["B", V, "[DTZQPALNUM]", F]
  - ["[NUMLJC]", VSU, "[DTZQR]", F]
  - ["M", VS, "[PALNUMVSJ]|$", F]
  - ["MC?", U, "[ALNUM]", F]
  - ["[NLJ]", U, "[ALNUM]+($|[PC.])", F]
  - ["^[^BFGE]*[NLJVS]", S, "P[^BF]*$|[ALNUMVSJ]", F]
  - ["^[^BFGE]*[US]", V, "[PALNUMVSJ][^BF]*$", F]
  - ["F.*C", S, "[ALNUM]", F]
  - ["B", N, "$|[C,.]", A]
  - ["", VSJUM, "", N]
  - ["(^|[DTZXQP.F])([AL][C,]?)*", GE, "[GEAL,]*[NL]", a]  # as A, but it follows no L
  - ["(^|[DTZXQP.F]|[GE])(A[C,]?)*A", GE, "[AL,]*[NL]", A]
  - ["L", a, "", G]
  - ["", a, "", A]
  - ["[NB]G", E, "[AL]*N", A]
  - ["[DTZX]A*", GE, "", N]
  - ["B([AL][C,]*)*", L, "$|[C,.]", A]
  - ["", L, "[,]?[AL]*[NL]|C[AL]+N", A]
  - ["", L, "", N]
  - ["(^|[^BNAC,])(A[C,]*)*", A, "$|[^ANC,]|[C,]+[^AC,]", N]
  - ["", Q, "$|[^AN]", N]

# Spelling. The first pattern that fits gives the base form.
plurals:
  - ["(ss|us|nnis|[rs]is|llis|^axis|^.s|^gas|^lens|^canvas|^christmas|^glasses|^clothes|^news|^series)$", "{}"]
  - ["(cook|brown|smooth|hood|vegg|mov|bean|zomb|self|goal|boot|^p|^t|neckt|bowt)ies$", "{}ie"]
  - ["(.)ies$", "{}y"]
  - ["(kni|wi|^li)ves$", "{}fe"]
  - ["(lea|loa|hoo|scar|shel|cal|hal|wol)ves$", "{}f"]
  - ["(stache|headache|quiche)s$", "{}"]
  - ["(ss|x|ch|sh|bus|cactus|lens|canvas|tomato|potato|mango|hero|flamingo|volcano)es$", "{}"]
  - ["(.)s$", "{}"]
  - ["(^|wo|police|fire|gentle|fisher|business|snow|sales|work|horse|crafts)men$", "{}man"]
irregular_nouns: {people: person, children: child, feet: foot, teeth: tooth, mice: mouse,
  geese: goose, oxen: ox, cacti: cactus, menus: menu}
# A verb's endings: [ending, tag, what may replace it]. A listed verb wins, and else the first.
endings:
  - [ing, G, ["", e]]
  - [ying, G, [ie]]
  - [ied, E, ["y"]]
  - [ed, E, ["", e]]
  - [ies, S, ["y"]]
  - [s, S, [""]]
  - [es, S, [""]]
irregular_verbs: {wore: wear, worn: wear, held: hold, rode: ride, ridden: ride, sat: sit,
  stood: stand, lain: lie, laid: lay, hung: hang, ate: eat, eaten: eat, flew: fly, flown: fly,
  drove: drive, driven: drive, threw: throw, thrown: throw, caught: catch, drank: drink,
  drunk: drink, ran: run, swam: swim, swum: swim, swung: swing, slept: sleep, grew: grow,
  grown: grow, fed: feed, made: make, took: take, taken: take, gave: give, given: give, seen: see,
  saw: see, went: go, gone: go, came: come, got: get, kept: keep, led: lead, sold: sell,
  stuck: stick, written: write, wrote: write, drawn: draw, drew: draw, built: build, hidden: hide,
  hid: hide, fell: fall, fallen: fall, sewn: sew, bent: bend, knelt: kneel, said: say, shown: show,
  taught: teach, bitten: bite, blew: blow, blown: blow, brought: bring, leant: lean, lit: light,
  broken: break, broke: break, torn: tear, strung: string, spoke: speak, shone: shine, dug: dig,
  had: have, has: have}
adjective_ending: "..(ful|ous|less|ical|[a-z][a-z]ish|colou?red|sleeved|haired|shaped)$"
participle_ending: "[aeiouy].*ing$|[aeiouy].*[^e]ed$"  # of a verb that no list has

verbs: adjust appear approach attach bake belong bend blow bring carry catch celebrate chase chew
  climb come connect consist contain crouch cut dangle decorate depict dig drag draw eat emit
  enclose enjoy enter examine fall feed fill fly follow gather gaze get give go grab grasp graze
  grow hang have hide hit hold hug install kneel lay lean lick lie listen locate look make
  observe occupy operate overlook perch pose pour prepare protect protrude pull push put reach
  read reflect rest say scatter see sell separate serve sew shine sit situate sleep smell sniff
  speak stare steer surround suspend swim take talk teach throw touch travel use wade wait
  wear write keep
noun_verbs: arrange balance bite block border break build cast cook cover crash cross dock display
  dress drink drive drop exit extend feature float grip guide help jump kick kiss land lead lift
  load mix mount move paint park pass pet pick pile play plug point print prop ride roll run
  sail set show skate skateboard ski slice slide smile smoke snowboard splash stack stand stick
  stop stretch support surf swing tie tow turn type walk wash watch wave work wrap face
# Nouns for the most part. They are listed for the base form of their participles.
rare_verbs: line place top plant light string tear tape shade frame store shape tile pave stripe
  leave seat secure position strap chain close pack stuff
# "Parked by a tree" says where, but "pulled by a horse" says who.
intransitives: sit stand lie lay park grow walk run fly locate place situate seat stop rest hang dock
  lean float pass go come wait sleep graze swim perch position plant stack pile set gather mount
  kneel crouch play
ing_nouns: building ceiling railing clothing painting drawing frosting icing awning topping dressing
  bedding lighting siding writing lettering opening landing crossing fencing netting molding
  flooring scaffolding wedding pudding earring morning evening seasoning marking covering legging
  stocking something anything dumpling duckling stuffing filling carving setting clearing roofing paneling
  shelving wiring housing coating serving seating landscaping
nouns: radish jellyfish starfish goldfish polish garnish hundred bobsled moped seabed flowerbed
  riverbed flatbed
compounds: parking_lot parking_meter parking_space cutting_board dining_table dining_room living_room
  swimming_pool frying_pan baking_sheet steering_wheel washing_machine vending_machine shopping_cart
  shopping_bag bathing_suit hot_dog teddy_bear polar_bear stop_sign stop_light bus_stop
  skate_board skate_park surf_board snow_board ski_lift ski_pole ski_slope train_track tv_stand
  night_stand light_post light_pole light_switch light_fixture light_bulb traffic_light street_light
  wet_suit remote_control french_fry orange_juice paper_towel toilet_paper side_walk cross_walk
  wrist_watch neck_tie bow_tie dress_shirt wine_glass ice_cream home_plate
containers: glass cup mug bowl plate bottle box basket vase jar can bag tray pot pitcher bucket

colours: white black blue green red brown yellow gray grey pink purple tan beige maroon teal
  turquoise golden blond blonde navy khaki burgundy violet
shades: light dark bright pale navy
adjectives: small large big little tiny huge giant tall short long wide narrow thick thin high low
  old young new older younger elderly dark bright pale open closed empty full round rectangular
  circular triangular oval flat wooden metallic shiny dirty clean wet dry bare bald calm clear cloudy
  sunny snowy grassy sandy rocky leafy fluffy furry hairy fuzzy rusty muddy dusty curly wavy choppy
  pointy puffy blurry messy busy happy sad cute pretty beautiful fresh ripe raw hot cold warm soft
  hard smooth rough sharp heavy skinny fat distant dead lush tropical antique vintage modern
  ornate decorative electric electronic digital plaid floral striped spotted checkered multicolored
  asian male female professional transparent reflective overcast steep deep shallow dense healthy
  public outdoor indoor urban rural wild main upper lower larger smaller taller different fancy
  nice plain casual vertical horizontal overhead commercial double barefoot asleep visible
  multi-colored stainless_steel long_sleeved short_sleeved long_sleeve short_sleeve
noun_adjectives: orange silver gold light square wood metal plastic glass brick stone concrete cement
  leather steel iron ceramic porcelain marble denim rubber cardboard chrome wicker brass granite
  cotton wool paper chocolate cream

# Names that mean the same. The first stands for the others.
same_labels:
  - bicycle bike
  - motorcycle motorbike
  - airplane plane aeroplane
  - sofa couch
  - television tv
  - refrigerator fridge
  - phone telephone
  - cell_phone mobile_phone smartphone
  - child kid
  - person human someone somebody anyone anybody
  - something anything thing
  - racket racquet
  - tennis_racket tennis_racquet
  - donut doughnut
  - car automobile
  - taxi cab taxi_cab
  - pants trousers
  - glasses eyeglasses spectacles
  - tire tyre
  - trash_can garbage_can
  - fire_hydrant hydrant
  - remote_control remote
  - bathtub tub
  - tie necktie
  - clothes clothing
same_attributes:
  - gray grey
  - wood wooden
  - large big
  - small little
  - blond blonde
  - gold golden
  - metal metallic
# In base forms, without articles. A preposition's also count after a verb.
same_predicates:
  - on upon onto down_on
  - flown_by
  - played_by
  - on_top_of atop
  - under underneath beneath
  - next_to beside besides adjacent_to
  - near close_to near_to nearby
  - inside inside_of within
  - between in_between
  - toward towards
  - off off_of
  - among amongst amid
  - to_left_of left_of on_left_of at_left_of on_left_side_of to_left_side_of
  - to_right_of right_of on_right_of at_right_of on_right_side_of to_right_side_of
  - lie lay
  - sit seat
  - wear dress_in have_on
  - cover_by cover_in cover_with
# "The arm of a boy" is "a boy has an arm".
inverses: {of: have, belong_to: have, flown_by: fly, played_by: play}

# A word finds the names under it, and those under them. "Something" finds any name.
kinds:
  person: man woman child adult lady guy gentleman teenager player skier surfer skateboarder
    snowboarder skater rider biker cyclist motorcyclist pedestrian passenger spectator driver pilot
    worker chef officer policeman police_officer soldier tourist student customer vendor athlete
    swimmer batter catcher umpire referee coach jockey cowboy farmer photographer waiter waitress
    mother father parent daughter son bride groom visitor shopper employee doctor nurse
    firefighter fireman businessman
  child: boy girl baby toddler
  player: baseball_player tennis_player soccer_player football_player
  animal: dog cat horse cow bull calf sheep lamb goat pig donkey zebra giraffe elephant bear lion
    tiger monkey gorilla deer antelope camel rhino panda wolf fox rabbit bunny squirrel kangaroo
    frog turtle lizard bird pony
  dog: puppy
  cat: kitten
  bear: polar_bear
  bird: duck goose swan pigeon seagull eagle owl parrot flamingo ostrich penguin
  vehicle: car truck bus van minivan suv jeep taxi motorcycle bicycle scooter train tram tractor
    ambulance fire_truck school_bus boat airplane helicopter
  furniture: chair armchair table desk sofa bed bench stool cabinet dresser nightstand bookcase
    bookshelf coffee_table dining_table ottoman wardrobe
  fruit: apple banana orange lemon lime grape strawberry blueberry raspberry cherry pear peach
    pineapple mango melon watermelon kiwi
  vegetable: broccoli carrot lettuce onion potato tomato cucumber spinach celery cabbage
    cauliflower pea asparagus zucchini
  clothes: shirt t-shirt blouse sweater sweatshirt hoodie jacket coat vest suit dress skirt pants
    jeans shorts uniform jersey wetsuit
# With the clothes, these are what "and" joins to the last thing worn.
accessories: hat cap helmet glasses sunglasses goggles tie scarf glove sock shoe boot sneaker belt
  backpack watch necklace

# What follows gives close matches, which are never exact.
close_labels:
  - man guy gentleman
  - woman lady
  - hat cap
  - coat jacket
  - shirt t-shirt jersey
  - street road
  - rock stone
  - shoe sneaker
  - cup mug
  - ocean sea
  - boat ship
  - bag purse handbag
  - airplane jet aircraft
  - glasses sunglasses
  - pants jeans
  - rug carpet
close_predicates:
  - wear in with
  - ride on sit_on
  - have with
  - have wear
  - hold with
# The same fact, told from the other end.
converses: {above: below, over: under, behind: in_front_of, to_left_of: to_right_of, near: near,
  next_to: next_to, contain: in, have: on}
