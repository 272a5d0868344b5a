<?xml version="1.0" encoding="utf-8"?>
<testsuites tests="6" failures="0" name="Squares">
  <testsuite tests="3" failures="0" name="squares">
    <testcase classname="squares" name="AP must be at least 50 on clean images" />
    <testcase classname="squares" name="recall must be at least 99 under every attack, at score 0.5" />
    <testcase classname="squares" name="no image may fail, and every attack must work" />
    <system-out>stored_models:squares on 3 images of data/labels.json: the attacker knows the model and may change each stored 8-bit image by up to 1/255 in the L-inf norm.</system-out>
  </testsuite>
  <testsuite tests="3" failures="0" name="squares+squeezing:bit_depth=7">
    <testcase classname="squares+squeezing:bit_depth=7" name="AP must be at least 50 on clean images" />
    <testcase classname="squares+squeezing:bit_depth=7" name="recall must be at least 99 under every attack, at score 0.5" />
    <testcase classname="squares+squeezing:bit_depth=7" name="no image may fail, and every attack must work" />
    <system-out>stored_models:squares on 3 images of data/labels.json, behind FeatureSqueezing: the attacker knows the model and may change each stored 8-bit image by up to 1/255 in the L-inf norm.</system-out>
  </testsuite>
</testsuites>
