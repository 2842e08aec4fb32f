import { setTimeout as sleep } from 'node:timers/promises';
import type { Ground, Line, Point } from '../../core/checkpoints';
import { messageOf } from '../../core/errors';
import { routingFilesIn } from '../../core/trajectory';
import { editLine, readLine } from '../../store/checkpoints';
import type { Store } from '../../store/store';
import type { Markers } from '../state/markers';
import type { Spool } from '../state/spool';

const RETRY_MS = { first: 250, most: 5000 };

export interface Source {
  trialId: string;
  stay: number;
  spool: Spool;
  markers: Markers;
  ground: Ground;
}

/** Carries the checkpoints of a host's trials to the store, in order, for as long as each trial holds its slot. */
export class Uploads {
  private readonly underWay = new Map<string, Promise<void>>();

  constructor(
    private readonly store: Store,
    private readonly warn: (trial: string, message: string) => void,
  ) {}

  /** Resolves once the spool has nothing that waits. Never rejects. */
  start(source: Source): Promise<void> {
    const { key } = source.spool;
    const done = (this.underWay.get(key) ?? Promise.resolve())
      .then(() => this.persist(source))
      .finally(() => this.underWay.get(key) === done && this.underWay.delete(key));
    this.underWay.set(key, done);
    return done;
  }

  async waitFor(source: Source, ms: number, signal?: AbortSignal): Promise<void> {
    const over = new AbortController();
    const patience = sleep(Math.max(ms, 0), undefined, {
      signal: AbortSignal.any([over.signal, signal ?? []].flat()),
    });
    await Promise.race([this.start(source), patience.catch(() => undefined)]);
    over.abort();
  }

  private async persist(source: Source): Promise<void> {
    for (let delayMs = RETRY_MS.first; ; delayMs = Math.min(2 * delayMs, RETRY_MS.most)) {
      try {
        return await this.upload(source);
      } catch (error) {
        if (delayMs === 2 * RETRY_MS.first)
          this.warn(source.trialId, `Cannot store a checkpoint yet: ${messageOf(error)}`);
        await sleep(delayMs, undefined, { ref: false });
      }
    }
  }

  private async upload({ trialId, stay, spool, markers, ground }: Source): Promise<void> {
    const { store } = this;
    const line = spool.waiting.length > 0 ? await readLine(store, trialId) : null;
    const isOurs = (current: Line | null): current is Line =>
      current?.stay === stay && current.folder === line?.folder;
    // The trial has moved on, or was deleted.
    if (!isOurs(line)) return;
    const { folder } = line;
    for (const number of spool.waiting) {
      const { carry, checkpoint } = spool.read(number) ?? {};
      const files = Object.values(checkpoint?.layer ?? {}).map(({ file }) => file);
      if (carry && checkpoint) {
        for (const file of routingFilesIn(checkpoint.entries))
          await store.put(folder, file, await markers.readRouting(file));
        for (const file of files) await store.upload(folder, file, spool.path(file));
        const point: Point = { ...carry.last, folder, file: `${stay}.${number}.json` };
        await store.put(folder, point.file, JSON.stringify(checkpoint));
        await editLine(store, trialId, (current) =>
          isOurs(current) &&
          !current.points.some((each) => each.folder === folder && each.file === point.file)
            ? { ...current, ground: current.ground ?? ground, points: [...current.points, point] }
            : null,
        );
      }
      await spool.noteStored(number, files);
    }
  }
}
