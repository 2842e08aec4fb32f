import type { TrialSpec } from './request';

/** Sample `index` of a request. A shared seed would repeat one sample. */
export function withOwnSeed(spec: TrialSpec, index: number): TrialSpec {
  const { policy } = spec;
  const seed = policy?.sampling.seed;
  if (!policy || typeof seed !== 'number') return spec;
  return { ...spec, policy: { ...policy, sampling: { ...policy.sampling, seed: seed + index } } };
}
