# A job as a file. Every flag is a key, and a flag beats the file:
#
#   stg estimate --config examples/job.yaml --pp 8

schema_version: 1
model: llama3-70b
topology: dgx-h100
gpus: 256
tp: 8
pp: 4
vpp: 5
global_batch: 256
set:
  topology.scale_out.bandwidth: 800 Gb/s
