import atexit
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import hydra
from observe import see


def write_later(name, delay_s):
    time.sleep(delay_s)
    see(written_by=name)


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    global pool
    see(is_main=threading.current_thread() is threading.main_thread())
    pool = ThreadPoolExecutor(1)
    pool.submit(write_later, "pool", 0.3).add_done_callback(lambda _: saved.set())
    threading.Thread(target=lambda: saved.wait() and write_later("thread", 0.3)).start()
    threading.Thread(target=write_later, args=("daemon", 600), daemon=True).start()
    atexit.register(see, at_exit=True)


if __name__ == "__main__":
    saved = threading.Event()
    main()
