import { TrialError } from '../../core/errors';
import { isMilesSession, type TrialSpec } from '../../core/request';
import { FILE, readStored, type Store } from '../../store/store';
import type { Attempt } from '../state/attempt';
import { ChatPolicy } from './chat';
import { llamacpp } from './engines/llamacpp';
import { sglang } from './engines/sglang';
import { vllm } from './engines/vllm';
import { keyFor } from './http';
import { MilesSessionPolicy } from './miles-session';
import type { Policy } from './policy';
import { recordingSchema, ReplayPolicy } from './replay';
import { TokenPolicy } from './token-policy';
import { loadTokenizer, type TokenizerPlaces } from './tokens/load';

const ENGINES = { sglang, vllm, llamacpp };

export interface PolicySources {
  /** For each endpoint, the variable that holds its key. */
  keys: Record<string, string>;
  tokenizers: TokenizerPlaces;
  /** Holds the recorded script of a trial that has no endpoint. */
  store: Store;
}

export async function policyFor(
  { policy, limits }: TrialSpec,
  { keys, tokenizers, store }: PolicySources,
  { trialId, markers, noteRetry }: Attempt,
): Promise<Policy> {
  if (policy) {
    const onRetry = (attempt: number, cause: string): void => noteRetry({ step: 'policy', attempt, cause });
    const options = { spec: policy, key: keyFor(policy.base_url, keys), trialId, onRetry };
    if (policy.api === 'chat')
      return isMilesSession(policy.base_url) ? new MilesSessionPolicy(options) : new ChatPolicy(options);
    const tokenizer = await loadTokenizer(
      policy.tokenizer ?? policy.model,
      policy.template_options,
      tokenizers,
    );
    const saveRouting = (rows: Int16Array): Promise<string> => markers.saveRouting(rows);
    return new TokenPolicy(options, { engine: ENGINES[policy.api], tokenizer, limits, saveRouting });
  }
  const recording = await readStored(store, trialId, FILE.replay, recordingSchema);
  if (!recording)
    throw new TrialError(
      'policy_server',
      `The recorded script is missing from ${store.location}/${trialId}.`,
    );
  return new ReplayPolicy(recording);
}
