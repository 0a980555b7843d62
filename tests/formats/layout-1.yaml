version: 1
dimensions:
  - {name: tp, ranks: 2, collective: allgather, size: 8MiB, calls: 3, background: true}
  - {name: ep, ranks: 2, weights: [3, 1]}
  - {name: pp, ranks: 2, matrix: [[0, 4MiB], [1MiB, 0]]}
