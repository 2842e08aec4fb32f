/** Why a kind of sandbox cannot be used, as the global set-up found. */
export const whyMissing = (kind: string): string | undefined =>
  JSON.parse(process.env.TRIALFLOW_TEST_MISSING)[kind];

/** Whether the set of tests that is running covers this kind of sandbox. See jest.config.js. */
export function isInSet(kind: string) {
  const set = process.env.TRIALFLOW_TEST_SET;
  return set === undefined || set.startsWith('cluster') === (kind === 'kubernetes');
}
