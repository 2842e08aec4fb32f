#!/usr/bin/env node
/** Declares the commands. Each is loaded only when it runs, so `--help` is quick. */
import { Command, CommanderError } from 'commander';
import { closeMcpConnections } from '../activities/tools/mcp-connection';
import { InputError } from '../core/errors';
import { VERSION } from '../system/version';
import {
  batchFlags,
  commonFlags,
  forkFlags,
  gradingFlags,
  selectionFlags,
  serveFlags,
  workerFlags,
} from './options/flags';

interface CommandModule {
  /** Returns the exit code. */
  main(args: string[], flags: unknown): Promise<number>;
}

const program = new Command('trialflow')
  .description('Sandboxed trials for agentic reinforcement learning, as durable Temporal workflows.')
  .version(VERSION)
  .exitOverride();

function command(
  usage: string,
  description: string,
  load: () => Promise<CommandModule>,
  parent = program,
): Command {
  const declared = parent
    .command(usage)
    .description(description)
    .showHelpAfterError('(add --help for the options)');
  return declared.action(async () => {
    process.exitCode = await (await load()).main(declared.args, declared.opts()).finally(closeMcpConnections);
  });
}

const START_TIMEOUT = [
  '--start-timeout <seconds>',
  'at start-up, wait this long for Temporal, the store and the sandbox back end (default: 0)',
] as const;

const trialFlags = (declared: Command): Command => commonFlags(workerFlags(gradingFlags(declared)));

trialFlags(
  batchFlags(
    command(
      'run <task...>',
      'run tasks, folders of tasks or JSONL datasets, and wait for the results',
      () => import('./commands/run.js'),
    ),
  ),
);
trialFlags(
  forkFlags(
    command(
      'fork <id>',
      "go on from a turn of a trial that has checkpoints; what no flag sets is that trial's",
      () => import('./commands/fork.js'),
    ),
  ),
);
commonFlags(
  command(
    'demo',
    'run a group of trials on the bundled tasks, with a recorded script as the policy',
    () => import('./commands/demo.js'),
  ),
);
commonFlags(
  workerFlags(
    serveFlags(
      command(
        'serve',
        'run the HTTP gateway, with a worker unless told not to',
        () => import('./commands/serve.js'),
      ).option(...START_TIMEOUT),
    ),
  ),
);
commonFlags(
  workerFlags(
    command('worker', "run this host's worker", () => import('./commands/worker.js'))
      .option('--metrics-port <n>', 'serve Prometheus metrics at /metrics, and /livez')
      .option('--metrics-host <address>', 'where to serve them', '127.0.0.1')
      .option(...START_TIMEOUT)
      .option(
        '--stateful-set <name>',
        "this pod's StatefulSet: when it is scaled below the pod, finish the trials before stopping",
      ),
  ),
);
const agents = program.command('agents').description("manage this host's agent programs");
commonFlags(
  command(
    'install <agent...>',
    'fetch a program, by NAME[@VERSION] or from a YAML file of your own',
    async () => ({ main: (await import('./commands/agents.js')).add }),
    agents,
  ),
);
commonFlags(
  command(
    'ls',
    'list the programs, installed or not',
    async () => ({ main: (await import('./commands/agents.js')).list }),
    agents,
  ),
);
commonFlags(
  command('ls', 'list trials', () => import('./commands/ls.js'))
    .option('--label <key=value...>', 'only trials with these labels')
    .option('--status <status>', 'queued, running, scored, failed or aborted')
    .option('--task <name>', 'only trials of this task')
    .option('--run <name>', 'only trials of this run')
    .option('--min-reward <r>', 'only trials with at least this reward')
    .option('--max-reward <r>', 'only trials with at most this reward')
    .option('--limit <n>', 'at most this many', '50')
    .option('--json', 'one trial per line'),
);
commonFlags(
  command('runs', 'list runs', () => import('./commands/runs.js')).option('--json', 'one run per line'),
);
commonFlags(
  command('compare <a> <b>', 'compare two runs, task by task', () => import('./commands/compare.js')).option(
    '--json',
    'as one object',
  ),
);
commonFlags(
  command('rm <name...>', 'delete finished runs, groups or trials', () => import('./commands/rm.js')).option(
    '-y, --yes',
    'do not ask',
  ),
);
commonFlags(
  command(
    'gc',
    'remove the tasks and images that nothing uses, and say what that freed',
    () => import('./commands/gc.js'),
  ).option('--unused-days <n>', 'keep what was used more recently', '1'),
);
commonFlags(
  command(
    'show <id>',
    "print a trial's turns, commands, patch, verdict and credit, or sum up a run or a group",
    () => import('./commands/show.js'),
  )
    .option('-f, --follow', 'go on printing until the trial ends')
    .option('--full', 'do not shorten output and replies')
    .option('--json', 'the result alone'),
);
commonFlags(
  workerFlags(
    command(
      'shell <id> [command...]',
      'open a shell in a new sandbox as a trial left it, or run the command after -- there',
      () => import('./commands/shell.js'),
    ).option('--turn <n>', 'as it was before this turn, which needs a checkpoint'),
  ),
);
commonFlags(
  selectionFlags(
    command(
      'export [run...]',
      'write runs, groups or trials in the format of another tool',
      () => import('./commands/export.js'),
    )
      .option(
        '--format <name>',
        'harbor (a job directory), atif (trajectories), swebench (predictions) or sft (conversations)',
        'harbor',
      )
      .option('-o, --out <path>', 'the folder or file to write')
      .option('--min-reward <r>', 'only trials with at least this reward')
      .option('--sample <n>', 'swebench: which trial of each task (default: 0)'),
  ),
);
commonFlags(
  selectionFlags(
    command(
      'report [run...]',
      'write one HTML page on runs, groups or trials',
      () => import('./commands/report.js'),
    )
      .option('-o, --out <file>', 'the file to write (default: NAME.html)')
      .option('--max-size-mb <n>', 'shorten long text to keep the page near this size', '100'),
  ),
);
commonFlags(
  command('cancel <id...>', 'cancel trials and wait for their cleanup', () => import('./commands/cancel.js')),
);
trialFlags(
  command(
    'regrade <id...>',
    'verify stored patches again, with no model call',
    () => import('./commands/regrade.js'),
  )
    .option('-k, --samples <n>', 'verdicts on each patch', '1')
    .option('--json', 'one result per line'),
);
trialFlags(
  command(
    'check <task...>',
    'load tasks, and with --run prove them sound',
    () => import('./commands/check.js'),
  )
    .option('--run', 'the oracle must score 1, an idle agent must not, and repeated verdicts must agree')
    .option('-k, --samples <n>', 'with --run: trials of each agent', '3'),
);
commonFlags(
  workerFlags(
    command(
      'doctor',
      'check this host, and print the deadlines in force',
      () => import('./commands/doctor.js'),
    ),
  ),
);
commonFlags(
  command('ui', "serve the embedded Temporal server's UI until Ctrl-C", () => import('./commands/ui.js'))
    .option('--dashboard', "serve trialflow's own dashboard instead, and open it")
    .option('--port <n>', 'for the dashboard; 0 picks a free one', '0'),
);
commonFlags(
  command(
    'drain',
    'stop this host from taking trials, and wait until its own have ended',
    () => import('./commands/drain.js'),
  )
    .option('--no-wait', 'return at once')
    .option('--move', 'move the trials that have checkpoints to other hosts')
    .option('--undo', 'take trials again'),
);
command(
  'replay-histories <file...>',
  'check that this version can continue exported workflow histories',
  () => import('./commands/replay-histories.js'),
);

// Output that is piped into `head`, or whose terminal has closed, must not stop a command halfway through its cleanup.
for (const stream of [process.stdout, process.stderr]) stream.on('error', () => undefined);

void program
  .parseAsync()
  .catch((error: unknown) => {
    if (error instanceof InputError) console.error(`trialflow: ${error.message}`);
    else if (!(error instanceof CommanderError)) console.error(error);
    process.exitCode =
      error instanceof CommanderError && error.exitCode === 0
        ? 0
        : error instanceof InputError || error instanceof CommanderError
          ? 2
          : 1;
  })
  // A worker that could not reach Temporal to say goodbye would keep the process alive.
  .finally(() => process.stdout.write('', () => process.stderr.write('', () => process.exit())));
