# For .gitlab-ci.yml. It expects moecheck in requirements.txt, and the recipes' baselines under baselines/.
default:
  image: python:3.12
  before_script:
    - pip install -r requirements.txt

moe-gate:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - moecheck run moe.yaml --backend kernels/moe.py:forward --out verdict
  artifacts:
    when: always
    paths: [verdict/]
    reports:
      junit: verdict/junit.xml

moe-nightly:
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  resource_group: moecheck-history
  timeout: 10h
  cache: # a cache can be evicted: for a history that must last, use a volume of the runner's
    key: moecheck-history
    paths: [history/]
    when: always
  script:
    - moecheck nightly nightly.yaml --history history --out night
  after_script:
    - moecheck report history --out night/report.html
  artifacts:
    when: always
    paths: [night/]
    reports:
      junit: night/junit.xml
