/** Which hosts have which tasks' images. It only saves time, so nothing here fails a trial. */
import type { PinnedTask } from '../../core/origin';
import { isSilent, NEWS_MS, readNews, type News } from '../../store/live';
import type { Store } from '../../store/store';
import { imageHolders, noteImageHolder } from '../../store/tasks';
import { untilAborted } from '../../system/shared-work';

const PATIENCE_MS = 3000;

export class ImageNotes {
  private readonly noted = new Set<string>();
  private news?: { at: number; all: Promise<News[]> };

  constructor(
    private readonly store: Store,
    private readonly hostId: string,
  ) {}

  noteHeld(task: PinnedTask | undefined): void {
    if (!task || this.noted.has(task.sha256)) return;
    this.noted.add(task.sha256);
    noteImageHolder(this.store, task.sha256, this.hostId).catch(() => this.noted.delete(task.sha256));
  }

  /** Another host of the queue that has the image and a free slot, if `lacksImage` says that this one has none. */
  hostToPrefer(
    taskQueue: string,
    task: PinnedTask,
    lacksImage: () => Promise<boolean>,
  ): Promise<string | undefined> {
    const look = async (): Promise<string | undefined> => {
      const open = (await this.recentNews()).filter(
        (news) =>
          news.host !== this.hostId &&
          news.task_queue === taskQueue &&
          news.used < news.slots &&
          news.closed === undefined &&
          !isSilent(news),
      );
      if (open.length === 0 || !(await lacksImage())) return undefined;
      const holders = await imageHolders(this.store, task.sha256);
      const roomiestFirst = open.sort((a, b) => b.slots - b.used - (a.slots - a.used));
      return roomiestFirst.find(({ host }) => holders.includes(host))?.host;
    };
    return untilAborted(look(), AbortSignal.timeout(PATIENCE_MS)).catch(() => undefined);
  }

  private recentNews(): Promise<News[]> {
    if (!this.news || Date.now() - this.news.at > NEWS_MS)
      this.news = { at: Date.now(), all: readNews(this.store) };
    return this.news.all;
  }
}
