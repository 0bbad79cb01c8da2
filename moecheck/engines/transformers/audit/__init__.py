"""The audit's measuring half: each MoE layer against an oracle, and its weights against the checkpoint."""
