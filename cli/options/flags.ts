/** The flags, as `--help` shows them. `settings.ts` and the commands check their values. */
import { Option, type Command } from 'commander';

const collect = (value: string, earlier: string[] = []): string[] => [...earlier, value];

type Flag = [usage: string, help: string, more?: { env?: string; default?: string; repeat?: true }];

const FROM_ROW: Flag = [
  '--from-row <key>',
  "use this of a dataset's row: instruction, system_prompt, env, metadata or prompt; repeatable",
  { repeat: true },
];

function add(command: Command, group: string, flags: Flag[]): Command {
  for (const [usage, help, more] of flags) {
    const option = new Option(usage, help).helpGroup(`${group}:`);
    if (more?.env) option.env(more.env);
    if (more?.default) option.default(more.default, more.default);
    if (more?.repeat) option.argParser(collect);
    command.addOption(option);
  }
  return command;
}

export const commonFlags = (command: Command): Command =>
  add(command, 'Common options', [
    [
      '--data-dir <dir>',
      "this host's identity and state (default: ~/.local/state/trialflow)",
      { env: 'TRIALFLOW_DATA_DIR' },
    ],
    [
      '--trials-dir <dir>',
      'the store of results: a folder or s3://bucket/prefix (default: trials in the data directory)',
      { env: 'TRIALFLOW_TRIALS_DIR' },
    ],
    ['--tasks-dir <dir>', 'the folder in which requests name their task', { env: 'HARBOR_TASKS_DIR' }],
    ['--tokenizers-dir <dir>', 'the folder in which requests name their tokenizer'],
    [
      '--sandbox <name>',
      'docker (the default), kubernetes, bubblewrap, apptainer, swerex, or local, which isolates nothing; HARBOR_ENV_TYPE sets the default',
    ],
    [
      '--images-dir <dir>',
      'prebuilt images for bubblewrap and apptainer: folders, .sif or .tar files',
      { env: 'TRIALFLOW_IMAGES_DIR' },
    ],
    [
      '--kube-namespace <name>',
      "where kubernetes sandboxes run (default: the context's, or the pod's own)",
      { env: 'TRIALFLOW_KUBE_NAMESPACE' },
    ],
    [
      '--kube-pod-template <file>',
      "YAML for each sandbox's pod: its runtime class, placement, pull secrets and so on",
      { env: 'TRIALFLOW_KUBE_POD_TEMPLATE' },
    ],
    [
      '--kube-verifier-priority <class>',
      'the PriorityClass of pods that verify finished work, so that a full cluster starts them first',
    ],
    [
      '--image-registry <prefix>',
      "where tasks' images are pushed for kubernetes, such as registry.example.com/team",
      { env: 'TRIALFLOW_IMAGE_REGISTRY' },
    ],
    [
      '--buildkit <address>',
      'build those images here rather than with Docker, such as tcp://buildkitd:1234',
      { env: 'BUILDKIT_HOST' },
    ],
    ['--max-concurrent <n>', "this host's slots", { default: '8' }],
    [
      '--task-queue <name>',
      'the Temporal task queue of this deployment (default: trialflow)',
      { env: 'TRIALFLOW_TASK_QUEUE' },
    ],
    ['--log-level <level>', 'debug, info, warn or error', { default: 'info', env: 'TRIALFLOW_LOG_LEVEL' }],
  ]);

export const workerFlags = (command: Command): Command =>
  add(command, 'Host options', [
    [
      '--agent-timeout <seconds>',
      "the agent's time: the default and the ceiling (default: the task's, else 5400)",
    ],
    ['--host-grace <seconds>', 'how long a trial waits for a host that has gone (default: 300)'],
    [
      '--allow-env <name>',
      'let tasks and requests read this variable as ${name}; repeatable',
      { repeat: true },
    ],
    [
      '--allow-compose <key>',
      "let a task's Compose file reach the host with this key, such as volumes; repeatable",
      { repeat: true },
    ],
    [
      '--policy-key <url=name>',
      'send the key in variable <name> to endpoints under <url>; repeatable',
      { repeat: true },
    ],
    ['--tools <file>', "the tool agent's registry, in YAML (default: bash, view_file and edit_file)"],
    [
      '--agent-config <file>',
      'a mini-swe-agent YAML config for the bash agent; repeatable, and later files win',
      { repeat: true },
    ],
    ['--loop-host <address>', 'where gateways send the commands of external agents (default: 127.0.0.1)'],
    ['--loop-port <n>', 'its port (default: a free one)'],
    ['--loop-url <url>', 'how gateways reach it, where that is not at this address and port'],
    [
      '--allow-unauthenticated',
      'listen beyond loopback without TRIALFLOW_TOKEN: whoever reaches the port can run commands in sandboxes',
    ],
    ['--pids-limit <n>', 'processes and threads in one sandbox', { default: '2048' }],
    [
      '--prefetch <n>',
      'images of queued trials to build or pull at once; 0 waits for their slots',
      { default: '2' },
    ],
    ['--min-free-disk-mb <n>', 'admit no trial while less is free', { default: '1024' }],
    [
      '--keep-images-days <n>',
      "remove this host's built images and copies of tasks once unused for this long; 0 keeps them",
      { default: '7' },
    ],
    [
      '--keep-trials-days <n>',
      'remove finished trials, and tasks that none refers to, from the store after this long; 0 keeps them',
      { default: '0' },
    ],
  ]);

const POLICY_FLAGS: Flag[] = [
  [
    '--base-url <url>',
    'an OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1; its key is read from OPENAI_API_KEY',
  ],
  ['--model <name>', 'the model to ask for'],
  ['--api <name>', 'chat (the default), or sglang, vllm or llamacpp for tokens in and out'],
  ['--tokenizer <name>', 'a folder in --tokenizers-dir, or a hub id (default: the model); needs --api'],
  ['--sampling <json>', 'sampling settings, such as {"temperature": 1}'],
];

const RESULT_FLAGS: Flag[] = [
  ['--checkpoint-every <turns>', 'keep checkpoints, to fork trials and to outlive a lost host'],
  ['--credit', 'verify again without one edit, to learn what it was worth'],
  ['--credit-rule <rule>', 'strict (the default) or net; implies --credit'],
  ['--credit-blocks <which>', 'one (the default) or all; implies --credit'],
  [
    '--credit-utility <kind>',
    'report (the default), or reward for tasks without a test report; implies --credit',
  ],
  ['--credit-key <key>', 'seeds the choice of block (default: the trial id); implies --credit'],
  ['--label <key=value>', 'repeatable', { repeat: true }],
  ['--name <name>', 'names the run; a run that has this name goes on where it stopped'],
  ['--json', 'print one result per line, and nothing else, on standard output'],
];

export const batchFlags = (command: Command): Command =>
  add(command, 'Trial options', [
    ['--agent <name>', 'bash (the default), tool, oracle, nop, program, or one of "trialflow agents ls"'],
    ['--agent-command <command>', 'what the agent "program" runs in the sandbox'],
    ['--tool <name>', 'give the agent only this tool; repeatable (default: all)', { repeat: true }],
    ...POLICY_FLAGS,
    ['--replay <file>', 'play the commands of a mini-swe-agent trajectory or a JSON list instead'],
    ['-k, --samples <n>', 'trials of each task', { default: '1' }],
    ['--actions <kind>', 'tool (the default) for tool calls, or text for fenced blocks'],
    ['--max-turns <n>', "(default: the agent config's, else 100)"],
    ['--max-seq-len <n>', 'tokens in a conversation, its first prompt included'],
    ['--limit <n>', 'only the first n tasks or rows'],
    FROM_ROW,
    [
      '--url <gateway>',
      'run on that deployment, and upload the tasks if it takes them; its token is read from TRIALFLOW_TOKEN',
    ],
    ['--command-timeout <seconds>', "(default: the agent config's, else 30)"],
    ['--no-login-shell', "keep a login shell's environment from the agent's commands"],
    ...RESULT_FLAGS,
  ]);

export const forkFlags = (command: Command): Command =>
  add(command, 'Fork options', [
    ['--turn <n>', 'the turns before it are inherited, and it is sampled anew'],
    ['-n, --samples <n>', "forks; their mean reward is the value of that turn's state", { default: '1' }],
    ['--train-prefix', 'give the inherited tokens a mask of 1, as in a partial rollout'],
    ['--allow-inexact', 'do without the processes that were alive at that turn'],
    ...POLICY_FLAGS,
    ['--max-turns <n>', 'the inherited ones included'],
    ['--max-seq-len <n>', 'tokens in the conversation, the inherited ones included'],
    ['--command-timeout <seconds>', 'for each command'],
    ['--url <gateway>', 'fork a trial of that deployment, there; its token is read from TRIALFLOW_TOKEN'],
    ...RESULT_FLAGS,
  ]);

export const gradingFlags = (command: Command, group = 'Grading options'): Command =>
  add(command, group, [
    ['--verify <mode>', "task (the default) in the agent's sandbox, or fresh in a new one"],
    ['--drop-test-changes', 'grade the patch without its changes to tests; implies --verify fresh'],
    ['--test-path <pattern>', 'count this as a test too, as in .gitignore; repeatable', { repeat: true }],
    ['--not-test-path <pattern>', 'never count this as a test; repeatable', { repeat: true }],
    ['--prune-git-future', 'remove the git objects that HEAD cannot reach'],
    ['--no-network', "turn the agent's network off, whatever the task says"],
  ]);

export const selectionFlags = (command: Command): Command =>
  add(command, 'Selection options (default: the latest run)', [
    ['--label <key=value>', 'only trials with this label; repeatable', { repeat: true }],
    ['--all', 'every finished trial in the store'],
  ]);

/** Also for the gateway of `ui --dashboard`. */
export const SERVE_DEFAULTS = { maxQueued: '100000', callerGrace: '20', policyRetry: '60' };

export const serveFlags = (command: Command): Command =>
  add(gradingFlags(command, 'Grading options, for /run trials'), 'Gateway options', [
    ['--host <address>', 'where to listen', { default: '127.0.0.1' }],
    ['--port <n>', '0 picks a free one', { default: '11000' }],
    [
      '--allow-task-upload',
      'take tasks at PUT /v1/tasks: whoever has the token can then build and run any image',
    ],
    [
      '--max-queued <n>',
      'refuse new trials while this many wait for a slot',
      { default: SERVE_DEFAULTS.maxQueued },
    ],
    [
      '--caller-grace <seconds>',
      'cancel the /run trials of a gateway that has been dead this long',
      { default: SERVE_DEFAULTS.callerGrace },
    ],
    ['--command-timeout <seconds>', "for /run trials (default: the agent config's, else 30)"],
    ['--no-login-shell', "for /run trials: keep a login shell's environment from the agent's commands"],
    [
      '--policy-retry <seconds>',
      'how long a turn of a /run trial retries a failing endpoint',
      { default: SERVE_DEFAULTS.policyRetry },
    ],
    FROM_ROW,
    ['--credit <json>', 'edit credit for /run trials, as in a request; {} for the defaults'],
    ['--dashboard-port <n>', "accepted from Harbor's launch line; the dashboard is at /ui"],
    ['--agent-setup-timeout <seconds>', "accepted from Harbor's launch line; the agent needs no set-up"],
    ['--no-worker', 'leave the trials to separate `trialflow worker` processes'],
  ]);
