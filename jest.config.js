// These restart many processes, wait out real timeouts or drive other people's programs.
const SLOW = [
  'workflows/(deadlines|groups)',
  'temporal/(visibility|secure-temporal)',
  'activities/agent/(mini-peer|external|adapters)',
  'activities/phases/(resume|docker|interruptions|blame|integrity|floods|first-turn|spare)',
  'activities/sandbox/(allowlist|compose|docker-images|docker-clients|rootfs|faults)',
  'activities/checkpoint/moves',
  'activities/task/pin',
  'activities/workspace/rewards',
  'activities/policy/(updates|outcomes|routers|engine-classes)',
  'activities/programs/(named|relay|sandboxes)',
  'store/stores',
  'activities/tools/agent',
  'workers/host/(host|fleet|images)',
  'workers/gateway/(operations|miles|external)',
  'reports/(browser|dashboard)',
  'cli/(commands|run|runs|shell)',
  'deploy/processes',
  'upgrade/(in-place|side-by-side)',
  'bench/(chaos|rewards)',
];

// These need `.ci/with-cluster`.
const CLUSTER = ['activities/sandbox/kubernetes/\\w+', 'deploy/chart'];
// It would disturb any suite that ran beside it.
const OUTAGES = 'activities/sandbox/kubernetes/outages';
// The sandbox contract. The cluster's set runs it for Kubernetes, and the other sets for the other back ends.
const CONTRACT = [
  'activities/sandbox/(commands|dockerfile|faults|files|isolation|lifecycle|once)',
  'activities/phases/backends',
  'activities/checkpoint/files',
  'cli/shell',
];

// Every suite is in a set.
const anyOf = (...suites) => `/test/(${suites.join('|')})\\.test\\.ts$`;
const allBut = (...suites) => `^(?!.*${anyOf(...suites)})`;
const IGNORED = {
  quick: [anyOf(...SLOW, ...CLUSTER)],
  slow: [allBut(...SLOW)],
  cluster: [allBut(...CLUSTER, ...CONTRACT), anyOf(OUTAGES)],
  'cluster-outages': [allBut(OUTAGES)],
};

/** @type {import('jest').Config} */
module.exports = {
  roots: ['<rootDir>/test'],
  testMatch: ['**/*.test.ts'],
  testPathIgnorePatterns: IGNORED[process.env.TRIALFLOW_TEST_SET] ?? [anyOf(OUTAGES)],
  transform: {
    '\\.ts$': ['@swc/jest', { jsc: { parser: { syntax: 'typescript' }, target: 'es2022' } }],
  },
  moduleNameMapper: { '^@kubernetes/client-node$': '<rootDir>/test/support/kubernetes-client.cjs' },
  globalSetup: '<rootDir>/test/support/global-setup.ts',
  globalTeardown: '<rootDir>/test/support/global-teardown.ts',
  testSequencer: '<rootDir>/test/support/sequencer.mjs',
  // Tests wait on events, so this only ends one that hangs. Real servers are slow on a busy machine.
  testTimeout: 120_000,
  maxWorkers: 2,
};
