<?xml version="1.0" encoding="utf-8"?>
<testsuites tests="6" failures="0" errors="0" name="Squares">
  <testsuite tests="3" failures="0" errors="0" name="squares" skipped="0">
    <testcase classname="squares" name="AP must be at least 50 on clean images" />
    <testcase classname="squares" name="recall must be at least 99 under every attack (at score 0.5)" />
    <testcase classname="squares" name="no image may fail, and every attack must work" />
    <system-out>stored_models:squares, on 3 images of data/labels.json. The attacker knows the model and may change each pixel of the 8-bit image by up to 1/255 (eps).
Gate passed: AP must be at least 50 on clean images (the lowest is 100.0). The limit lies within the 95% interval, so other images could give the other verdict.
Gate passed: recall must be at least 99 under every attack (at score 0.5) (the lowest is 100.0). The limit lies within the 95% interval, so other images could give the other verdict.</system-out>
  </testsuite>
  <testsuite tests="3" failures="0" errors="0" name="squares+squeezing:bit_depth=7" skipped="0">
    <testcase classname="squares+squeezing:bit_depth=7" name="AP must be at least 50 on clean images" />
    <testcase classname="squares+squeezing:bit_depth=7" name="recall must be at least 99 under every attack (at score 0.5)" />
    <testcase classname="squares+squeezing:bit_depth=7" name="no image may fail, and every attack must work" />
    <system-out>stored_models:squares, behind FeatureSqueezing, on 3 images of data/labels.json. The attacker knows the model and may change each pixel of the 8-bit image by up to 1/255 (eps).
Gate passed: AP must be at least 50 on clean images (the lowest is 100.0). The limit lies within the 95% interval, so other images could give the other verdict.
Gate passed: recall must be at least 99 under every attack (at score 0.5) (the lowest is 100.0). The limit lies within the 95% interval, so other images could give the other verdict.
Gradients were approximated (BPDA) at these steps: all of FeatureSqueezing.</system-out>
  </testsuite>
</testsuites>
