"""The torch.compile backend. It finds norms in the graph that Dynamo has traced, and puts our calls in their place."""
