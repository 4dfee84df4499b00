# Add to .gitlab-ci.yml, and set REPROKIT_URL to reprokit's repository.
reprokit:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: 0 # bisecting needs the history
    INPUT_TARGET: tests/compile_model.py
    INPUT_OPTIONS: --backward
    INPUT_BASE: $CI_MERGE_REQUEST_DIFF_BASE_SHA
  script:
    - git clone --depth 1 "$REPROKIT_URL" /tmp/reprokit
    - python -m pip install -r requirements.txt
    - bash /tmp/reprokit/action/install.sh
    - bash /tmp/reprokit/action/run.sh
  artifacts:
    when: always
    paths: [reprokit_out]
    reports:
      junit: reprokit_out/junit.xml
