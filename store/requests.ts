/** What each trial and group was asked for. */
import { z } from 'zod';
import { REMOVED } from '../core/forks';
import { parseInput } from '../core/parse';
import { trialRequestSchema, type TrialSpec } from '../core/request';
import { forkedFromSchema, type TrialResult } from '../core/result';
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

/** Requests name no keys, but `sampling` and `env` take anything. */
const SECRET = /(key|secret|password|authorization|(?<!(eos|bos|pad|stop)_)token)$/i;

const isName = (value: unknown): boolean => typeof value === 'string' && /^\$\{\w+\}$/.test(value);

const withoutSecrets = (values: object): unknown =>
  JSON.parse(
    JSON.stringify(values, (key, value: unknown) => (SECRET.test(key) && !isName(value) ? REMOVED : value)),
  );

export function writeRequest(
  store: Store,
  id: string,
  spec: TrialSpec,
  run: string | undefined,
): Promise<void> {
  const stored: StoredRequest = {
    version: 1,
    request: {
      ...spec,
      env: spec.env && withoutSecrets(spec.env),
      policy: spec.policy && { ...spec.policy, sampling: withoutSecrets(spec.policy.sampling) },
    },
    model: spec.policy?.model ?? null,
    run: run ?? null,
    trialflow_version: VERSION,
  };
  return store.put(id, FILE.request, JSON.stringify(stored));
}

export const readRequest = (store: Store, id: string): Promise<StoredRequest | null> =>
  readStored(store, id, FILE.request, storedRequestSchema);

const specSchema = z.object(trialRequestSchema.shape);

/** The stored request of `id` as a trial's. Other keys, such as a group's, are dropped. */
export const specIn = ({ request }: Pick<StoredRequest, 'request'>, id: string): TrialSpec =>
  parseInput(specSchema, request, `The request of "${id}"`);

/** For a trial that has no result to say so yet. */
export const forkOfIn = (stored: StoredRequest | null): TrialResult['fork_of'] =>
  forkedFromSchema.safeParse(stored?.request.fork_of).data;
