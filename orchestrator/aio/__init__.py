"""The same classes and `run` for asyncio. Each call runs the blocking one on a thread of its own."""

from orchestrator.aio.batch import run
from orchestrator.aio.pool import AsyncPool
from orchestrator.aio.sandboxes import AsyncEnvironment, AsyncIsolatedServer
from orchestrator.aio.threads import in_thread
from orchestrator.aio.wrapper import Wrapper

Environment = AsyncEnvironment
IsolatedServer = AsyncIsolatedServer
Pool = AsyncPool

__all__ = ["Environment", "IsolatedServer", "Pool", "Wrapper", "in_thread", "run"]
