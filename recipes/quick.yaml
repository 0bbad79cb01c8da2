# Every check, in minutes on two cores, with no data set from a hub.
tasks:
  gsm8k: {data: builtin, limit: 24, shots: 2, fixed_shots: true, max_tokens: 96}
  rouge: {data: builtin, limit: 12, max_tokens: 40}
