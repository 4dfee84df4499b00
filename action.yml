name: reprokit
description: Check a torch.compile script. If it diverges, minify it and find the commit that broke it.

inputs:
  target:
    description: The script, model file or repro to check.
    required: true
  options:
    description: Options for check, minify and bisect, such as --backward. They are split at spaces.
    default: ""
  arguments:
    description: Arguments for the script. They are split at spaces.
    default: ""
  base:
    description: A commit without the failure. If it is empty, nothing is bisected.
    default: ${{ github.event.pull_request.base.sha || github.event.before }}
  head:
    description: A commit with the failure.
    default: HEAD
  build:
    description: A shell command that builds each commit while bisecting.
    default: ""
  output:
    description: The folder for the repro and the reports.
    default: reprokit_out

outputs:
  status:
    description: The exit status of reprokit check.
    value: ${{ steps.run.outputs.status }}
  culprit:
    description: The first bad commit, if one was found.
    value: ${{ steps.run.outputs.culprit }}

runs:
  using: composite
  steps:
    - name: Install reprokit beside the job's torch
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/action/install.sh"
    - name: Check, minify and bisect
      id: run
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/action/run.sh"
      env:
        INPUT_TARGET: ${{ inputs.target }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_ARGUMENTS: ${{ inputs.arguments }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_HEAD: ${{ inputs.head }}
        INPUT_BUILD: ${{ inputs.build }}
        INPUT_OUTPUT: ${{ inputs.output }}
