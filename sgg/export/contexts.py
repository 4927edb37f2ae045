"""The ONNX forms of the recurrent layers of MOTIFS, for the objects of one image."""
