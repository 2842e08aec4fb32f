/** Pauses for weight updates. They are kept in the store, because a signal stops at the workflow and the agent loop is an activity. */
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import pLimit from 'p-limit';
import { z } from 'zod';
import { hasLabels } from '../core/names';
import { labelsSchema } from '../core/request';
import { parseIntact } from '../core/stored';
import type { Store } from './store';

const POLL_MS = 250;
const FILE = 'pauses.json';

type Labels = Record<string, string>;
const pausesSchema = z.object({ version: z.literal(1), paused: z.array(labelsSchema) });

/** A damaged file holds nobody, and the next change replaces it. Otherwise it would fail every trial. */
const pausesIn = (bytes: Buffer | null): Labels[] =>
  (bytes && parseIntact(pausesSchema, bytes.toString(), FILE)?.paused) ?? [];

/** Each pause is a set of labels, and holds the trials that have them all. The empty set holds every trial. */
export class Pauses {
  private readonly id: string;
  private readonly oneAtATime = pLimit(1);
  private nextLook?: Promise<Labels[]>;

  constructor(
    private readonly store: Store,
    taskQueue: string,
  ) {
    // No trial's id starts like this.
    this.id = `_${taskQueue}`;
  }

  async list(): Promise<Labels[]> {
    return pausesIn(await this.store.get(this.id, FILE));
  }

  pause(labels: Labels): Promise<Labels[]> {
    return this.change((paused) => [...paused.filter((other) => !isDeepStrictEqual(other, labels)), labels]);
  }

  /** Ends the pauses that name these labels. With none, that is all of them. */
  resume(labels: Labels): Promise<Labels[]> {
    return this.change((paused) => paused.filter((other) => !hasLabels(other, labels)));
  }

  /** Returns once no pause holds a trial with these labels. `meanwhile` runs at each look that finds one, and may throw. */
  async waitOut(labels: Labels, meanwhile: () => void): Promise<void> {
    let paused = await this.list();
    while (paused.some((wanted) => hasLabels(labels, wanted))) {
      meanwhile();
      // All the waiting trials share one look.
      paused = await (this.nextLook ??= sleep(POLL_MS)
        .then(() => this.list())
        .finally(() => (this.nextLook = undefined)));
    }
  }

  /** In turn within this process, so that only other processes can make a write lose its race. */
  private change(edit: (paused: Labels[]) => Labels[]): Promise<Labels[]> {
    return this.oneAtATime(async () => {
      let paused: Labels[] = [];
      await this.store.update(this.id, FILE, (current) => {
        paused = edit(pausesIn(current));
        return JSON.stringify({ version: 1, paused });
      });
      return paused;
    });
  }
}
