# Muon for the layers' matrices, AdamW for the rest. Its updates are scaled to match AdamW's, so one rate serves.
name: muon
