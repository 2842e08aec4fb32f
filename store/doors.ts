/** Where a trial's host takes the commands of its external agent. They go there directly, so they cost no history. */
import { z } from 'zod';
import { nullIfDamaged, parseIntact } from '../core/stored';
import { FILE, readStored, type Store } from './store';

const doorSchema = z.object({
  version: z.literal(1),
  step: z.int(),
  steps: z.int(),
  attempt: z.int(),
  /** `key` is new in each attempt, and `machine` is set if only that one can reach `url`. */
  open: z.object({ url: z.string(), key: z.string(), machine: z.string().optional() }).optional(),
  /** How the agent ended this step. */
  ending: z.string().optional(),
});
export type Door = z.output<typeof doorSchema>;

export const DOOR_KEY_HEADER = 'x-trialflow-key';

/** A frozen worker that wakes cannot replace a later attempt's. */
export async function writeDoor(store: Store, id: string, door: Omit<Door, 'version'>): Promise<void> {
  await store.update(id, FILE.door, (bytes) => {
    const current = bytes && parseIntact(doorSchema, bytes.toString(), FILE.door);
    const isStale = current && (current.step - door.step || current.attempt - door.attempt) > 0;
    return isStale ? null : JSON.stringify({ version: 1, ...door });
  });
}

export const readDoor = (store: Store, id: string): Promise<Door | null> =>
  readStored(store, id, FILE.door, doorSchema).catch(nullIfDamaged);
