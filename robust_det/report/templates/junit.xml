<?xml version="1.0" encoding="utf-8"?>
{% macro counts(tests) %}tests="{{ tests | length }}" failures="{{ tests | selectattr("reasons") | list | length }}" errors="0"{% endmacro %}
{% if error is defined %}
<testsuites tests="1" failures="0" errors="1">
  <testsuite tests="1" failures="0" errors="1" name="plan">
    <testcase classname="plan" name="the plan must run"><error type="{{ error }}" message="{{ message }}"/></testcase>
  </testsuite>
</testsuites>
{% else %}
<testsuites {{ counts(tests) }} name="{{ title }}">
{% for run in runs %}
  <testsuite {{ counts(run.tests) }} name="{{ run.name }}" skipped="0">
{% if run.summary.grade %}
    <properties><property name="grade" value="{{ run.summary.grade }}"/></properties>
{% endif %}
{% for test in run.tests %}
    <testcase classname="{{ run.name }}" name="{{ test.title }}">
{% if test.reasons %}
      <failure type="gate" message="{{ test.reasons[0] }}">{{ test.reasons | join("\n") }}</failure>
{% elif test.verdict %}
      <system-out>{{ answer.gate(test.verdict) }}</system-out>
{% endif %}
    </testcase>
{% endfor %}
    <system-out>{{ answer.caveats(run.summary) | join("\n") }}</system-out>
  </testsuite>
{% endfor %}
</testsuites>
{% endif %}
