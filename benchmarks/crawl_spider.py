"""The Scrapy side of benchmarks.crawl, in a process of its own: `URL PAGES SETTINGS_JSON`. Prints JSON."""

import json
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import CrawlerProcess
from scrapy.http import Response

SETTINGS = {
    "COOKIES_ENABLED": False,  # or tldextract may download its list
    "LOG_LEVEL": "ERROR",
    "REMOTE_CONTROL_ENABLED": False,
    "ROBOTSTXT_OBEY": False,
    "TELNETCONSOLE_ENABLED": False,
}


def main(url: str, pages: int, settings: dict[str, Any]) -> None:
    fetched: set[str] = set()
    times: list[float] = []

    class Pages(Spider):
        name = "pages"

        async def start(self) -> AsyncIterator[Request]:
            times.append(time.monotonic())
            for number in range(pages):
                yield Request(f"{url}/page/{number}")

        def parse(self, response: Response) -> None:
            fetched.add(response.url)

        def closed(self, reason: str) -> None:
            times.append(time.monotonic())

    process = CrawlerProcess(SETTINGS | settings)
    process.crawl(Pages)
    process.start()
    print(json.dumps({"pages": len(fetched), "seconds": times[1] - times[0]}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
