# gsm8k alone. Fixed shots give every question the same prefix, which is computed once.
checks: [gsm8k]
tasks:
  gsm8k: {shots: 5, fixed_shots: true}
