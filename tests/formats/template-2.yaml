version: 2
name: kinds
machine: {gpus: [g0..1], links: [{from: g0, to: g1, kind: nvlink, bandwidth: 100 GB/s}], uplinks: [{from: g0..1, kind: roce, bandwidth: 200 Gb/s}]}
nodes: 2
gpu: A100
peer_access: false
sharp: true
