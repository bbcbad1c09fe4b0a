"""Twinpool: disaggregated LLM serving."""
