"""The pipeline behind every transport: authorise, plan, admit, reserve, score, settle."""
