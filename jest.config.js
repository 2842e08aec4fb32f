// These restart many processes, wait out real timeouts or drive other people's programs.
const SLOW = [
  'workflows/(deadlines|groups)',
  'temporal/(visibility|secure-temporal)',
  'activities/agent/(mini-peer|external|adapters)',
  'activities/phases/(resume|docker|interruptions|blame|integrity|floods)',
  'activities/sandbox/(allowlist|compose|docker-images|docker-clients|rootfs|faults)',
  'activities/task/pin',
  'activities/workspace/rewards',
  'activities/policy/(updates|outcomes|routers|engine-classes)',
  'activities/programs/(named|relay|sandboxes)',
  'store/stores',
  'activities/tools/agent',
  'workers/host/(host|fleet)',
  'workers/gateway/(operations|miles|external)',
  'reports/(browser|dashboard)',
  'cli/(commands|run|runs)',
  'upgrade/(in-place|side-by-side)',
  'bench/(chaos|rewards)',
];

// Each set ignores exactly what the other runs, so every suite is in one of them. With no set, all run.
const slow = `/test/(${SLOW.join('|')})\\.test\\.ts$`;
const IGNORED = { quick: [slow], slow: [`^(?!.*${slow})`] };

/** @type {import('jest').Config} */
module.exports = {
  roots: ['<rootDir>/test'],
  testMatch: ['**/*.test.ts'],
  testPathIgnorePatterns: IGNORED[process.env.TRIALFLOW_TEST_SET] ?? [],
  transform: {
    '\\.ts$': ['@swc/jest', { jsc: { parser: { syntax: 'typescript' }, target: 'es2022' } }],
  },
  globalSetup: '<rootDir>/test/support/global-setup.ts',
  globalTeardown: '<rootDir>/test/support/global-teardown.ts',
  testSequencer: '<rootDir>/test/support/sequencer.mjs',
  // Tests wait on events, so this only ends one that hangs. Real servers are slow on a busy machine.
  testTimeout: 120_000,
  maxWorkers: 2,
};
