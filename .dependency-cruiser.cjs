/** A folder imports only from those above it, types included. */
const ORDER = [
  'core',
  'system',
  'store',
  'workflows',
  'temporal',
  ...[
    'task',
    'sandbox',
    'programs',
    'state',
    'workspace',
    'checkpoint',
    'policy',
    'tools',
    'relay',
    'agent',
    'phases',
  ].map((room) => `activities/${room}`),
  'activities/index.ts',
  'client',
  'reports',
  'workers',
  'cli',
];

/** The parts of core that load zod or Node's own modules, directly or not. Workflows may use only their types. */
const HEAVY_CORE =
  '^core/(request|request-checks|checkpoints|forks|moves|inputs|row-inputs|orders|identity|stored|pool|agent-config|result|group|tokens|sequences|turns|program|trajectory|summary|digest|credit/(blocks|test-paths))\\.ts$';

const within = (names) => `^(${names.join('|')})(/|$)`;
const forbid = (name, from, to) => ({ name, severity: 'error', from, to });

const forbidden = [
  ...ORDER.slice(0, -1).map((name, at) =>
    forbid(
      `${name}-imports-only-from-above`,
      { path: within([name]) },
      { path: within(ORDER.slice(at + 1)), ...(name === 'workflows' && { pathNot: '^activities/' }) },
    ),
  ),
  forbid('every-file-has-a-room', { path: '^activities/', pathNot: within(ORDER) }, {}),
  forbid(
    'workflows-see-only-types-of-activities',
    { path: '^workflows/' },
    { path: '^activities/', dependencyTypesNot: ['type-only'] },
  ),
  forbid(
    'only-state-sees-the-lease-folder',
    { pathNot: '^activities/state/' },
    { path: '^activities/state/folder' },
  ),
  forbid(
    'lower-rooms-get-no-lease',
    { path: '^activities/(workspace|checkpoint|policy|tools|relay|agent)/' },
    { path: '^activities/state/leases?\\.ts' },
  ),
  forbid('no-cycles', {}, { circular: true }),
  { ...forbid('no-folder-cycles', {}, { circular: true }), scope: 'folder' },
  forbid('no-unresolved-imports', {}, { couldNotResolve: true }),
  forbid(
    'no-dev-dependencies',
    {},
    { dependencyTypes: ['npm-dev', 'npm-no-pkg'], dependencyTypesNot: ['type-only'] },
  ),
  forbid(
    'dockerode-stays-in-its-adapter',
    { pathNot: '^activities/sandbox/docker/' },
    { path: '/dockerode/' },
  ),
  forbid(
    'the-kubernetes-client-loads-only-when-used',
    {},
    { path: '/@kubernetes/', dependencyTypesNot: ['type-only', 'dynamic-import'] },
  ),
  forbid(
    'workflows-load-only-light-code',
    { path: '^(workflows|core)/', pathNot: HEAVY_CORE },
    { pathNot: ['^(workflows|core)/', '/@temporalio/(workflow|common)/'], dependencyTypesNot: ['type-only'] },
  ),
  forbid(
    'workflows-load-no-heavy-core',
    { path: '^(workflows|core)/', pathNot: HEAVY_CORE },
    { path: HEAVY_CORE, dependencyTypesNot: ['type-only'] },
  ),
];

/** @type {import('dependency-cruiser').IConfiguration} */
module.exports = {
  forbidden,
  options: {
    doNotFollow: { path: 'node_modules' },
    tsPreCompilationDeps: true,
    tsConfig: { fileName: 'tsconfig.json' },
    enhancedResolveOptions: { exportsFields: ['exports'], conditionNames: ['require', 'node', 'default'] },
  },
};
