/** What each trial and group was asked for. */
import { z } from 'zod';
import type { TrialSpec } from '../core/request';
import { VERSION } from '../system/version';
import { FILE, readStored, type Store } from './store';

export const storedRequestSchema = z.looseObject({
  version: z.literal(1),
  request: z.looseObject({}).describe('With its defaults filled in, and without secrets.'),
  model: z.string().nullable(),
  run: z.string().nullable().describe('The name of its "trialflow run".'),
  trialflow_version: z.string(),
});
export type StoredRequest = z.output<typeof storedRequestSchema>;

/** Requests name no keys, but `sampling` takes anything. */
const SECRET = /(key|secret|password|authorization|(?<!(eos|bos|pad|stop)_)token)$/i;

export function writeRequest(
  store: Store,
  id: string,
  spec: TrialSpec,
  run: string | undefined,
): Promise<void> {
  const sampling: unknown = JSON.parse(
    JSON.stringify(spec.policy?.sampling ?? {}, (key, value: unknown) =>
      SECRET.test(key) ? '[removed]' : value,
    ),
  );
  const stored: StoredRequest = {
    version: 1,
    request: { ...spec, policy: spec.policy && { ...spec.policy, sampling } },
    model: spec.policy?.model ?? null,
    run: run ?? null,
    trialflow_version: VERSION,
  };
  return store.put(id, FILE.request, JSON.stringify(stored));
}

export const readRequest = (store: Store, id: string): Promise<StoredRequest | null> =>
  readStored(store, id, FILE.request, storedRequestSchema);
