"""Published models, trained through the public interface alone."""
