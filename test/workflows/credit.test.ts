import { describe, expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { SUBMIT } from '../support/policy';
import { tempDir } from '../support/tasks';
import { HELLO, useDeployment, verifier } from '../support/trials';

const { trial, deployment } = useDeployment({ sandbox: 'local' });
const QUIET = 'true';
const GIT = 'git -c user.name=t -c user.email=t@example.com -c init.defaultBranch=main';
const COMMIT = `${GIT} init -q && git add -A && ${GIT} commit -q --allow-empty -m start`;

/** A number that depends on every name, type, executable bit, link target and byte in the folder. */
const FINGERPRINT = `find . -name .git -prune -o ! -type d -print0 | LC_ALL=C sort -z | perl -0ne '
  chomp; print $_, -l $_ ? "link" . readlink : ((stat)[2] & 0100) . do { local $/; open my $f, "<", $_; <$f> }
' | cksum | cut -d " " -f 1`;

const shell = (cwd, script) =>
  execFileSync('bash', ['-ec', script], { cwd, encoding: 'utf8', stdio: 'pipe' });

/**
 * Runs `edit` as the only block, on a workspace that `setUp` made. The reward is the workspace's fingerprint, so the
 * control proves that the patch rebuilds the final files, and the delta that the counterfactual has the first ones.
 */
async function expectExactCredit(name, setUp, edit, paths) {
  const task = deployment.addTask(name, {
    ...verifier(`${FINGERPRINT} >$logs/reward.txt`),
    'environment/Dockerfile': null,
    'environment/keep': '',
  });
  const before = Number(shell(join(task, 'environment'), `${setUp}\n${FINGERPRINT}`));
  const { id, result, outputs } = await trial([`set -e\n${edit}`], {
    task: name,
    credit: { utility: 'reward' },
  });
  expect(outputs[0]).toBe('');
  expect(result.reward).not.toBe(before);
  expect(result.credit).toEqual({
    status: 'ok',
    selected: 0,
    blocks: [
      {
        idx: 0,
        start_step: 0,
        end_step: 0,
        reason: 'ok',
        paths: paths.toSorted(),
        delta: result.reward - before,
      },
    ],
  });
  return Buffer.from(await (await fetch(`${deployment.url}/v1/trials/${id}/patch`)).arrayBuffer());
}

describe('a block is taken out exactly, with', () => {
  test.concurrent('odd names', async () => {
    const names = [
      '数.py',
      'a"b',
      ' padded ',
      ':colon',
      ':!x',
      '*.ts',
      '-rf',
      'new\nline',
      'tab\tbed',
      'back\\slash',
    ];
    const words = names.map((name) => `'./${name}'`).join(' ');
    await expectExactCredit(
      'names',
      `for f in ${words}; do echo old >"$f"; done`,
      `for f in ${words} $'caf\\xe9'; do echo new >>"$f"; done`,
      [...names, 'caf\udce9'],
    );
  });

  test.concurrent(
    'Latin-1, CRLF and binary content, modes, links and a file that became a folder',
    async () => {
      const patch = await expectExactCredit(
        'content',
        String.raw`printf 'caf\xe9\n' >latin; printf 'a\r\nb\r\n' >crlf; printf 'a\r\n' >eol; printf '\0\1\2' >binary
        echo '* text=auto' >.gitattributes; touch run swap gone; ln -s latin link; mkdir dir; touch dir/f; ${COMMIT}`,
        String.raw`printf '\xfc\n' >>latin; printf 'c\r\n' >>crlf; echo a >eol; printf '\0\377' >binary; chmod +x run
        ln -sf crlf link; rm -r swap gone dir; mkdir swap; touch swap/f dir`,
        ['latin', 'crlf', 'eol', 'binary', 'run', 'link', 'swap', 'swap/f', 'gone', 'dir', 'dir/f'],
      );
      expect(patch.includes(Buffer.from(' caf\xe9\n+\xfc\n', 'latin1'))).toBe(true);
    },
  );

  test.concurrent("the agent's git config, commits, gc and index lock", () =>
    expectExactCredit(
      'git',
      `echo 1 >a; echo 1 >b; ${COMMIT}`,
      `git config diff.external true; git config color.ui always; git config diff.noprefix true
       git update-index --assume-unchanged b; echo 2 >a; echo 2 >b; ${GIT} commit -qam work
       git gc -q --prune=now; touch .git/index.lock`,
      ['a', 'b'],
    ),
  );

  test.concurrent('nested repositories, with and without commits', () =>
    expectExactCredit(
      'nested',
      `${COMMIT}; mkdir old bare; (cd old; echo 1 >f; ${COMMIT}); ${GIT} init -q bare`,
      `echo 2 >old/f; mkdir new; (cd new; echo 1 >f; ${COMMIT}; ${GIT} init -q inner; echo 1 >inner/f)
       ${GIT} init -q empty; echo 1 >bare/f`,
      ['old/f', 'new/f', 'new/inner/f', 'bare/f'],
    ),
  );

  test.concurrent('a tracked file that is ignored, and a file that stops being ignored', () =>
    expectExactCredit(
      'ignored',
      `echo 1 >tracked.log; ${COMMIT}; printf '*.log\\nhidden\\n' >.gitignore; echo 1 >hidden`,
      `echo 2 >tracked.log; echo '*.log' >.gitignore`,
      ['tracked.log', '.gitignore', 'hidden'],
    ),
  );

  test.concurrent('a file that is added to an ignored folder by force', () =>
    expectExactCredit(
      'forced',
      `echo build >.gitignore; echo 1 >a; ${COMMIT}`,
      'mkdir build; echo 1 >build/f; git add -f build/f; git mv a build',
      ['a', 'build/a', 'build/f'],
    ),
  );

  test.concurrent('1,200 long paths', () => {
    const stem = 'long-name-'.repeat(12);
    const paths = Array.from({ length: 1200 }, (_, n) => `${stem}${n}`);
    return expectExactCredit('many', '', `for n in {0..1199}; do : >${stem}$n; done`, paths);
  });
});

const report = (wrap) =>
  verifier(`names() { for name in "$@"; do [[ -e $name ]] && echo "\\"$name\\""; done | paste -sd ,; }
    [[ -e a && -e b && -e kept ]] && resolved=true reward=1 || resolved=false reward=0
    echo $reward >$logs/reward.txt
    printf '${wrap('{"resolved": %s, "tests_status": {"FAIL_TO_PASS": {"success": [%s]}, "PASS_TO_PASS": {"success": [%s]}}}')}' \\
      $resolved "$(names a b)" "$(names kept)" >$logs/report.json`);
/** Resolved once the files `a` and `b` exist and `kept` still does. */
const REPORTING = {
  ...report((verdict) => verdict),
  'tests/config.json': '{"FAIL_TO_PASS": ["a", "b", "b"], "PASS_TO_PASS": ["kept"]}',
  'environment/kept': '',
};
const briefly = ({ credit }) =>
  credit.blocks.map(({ paths, reason, delta }) => [paths.join(), reason, delta]);

describe('credit', () => {
  test.concurrent('gives each block its reason, and judges every eligible one when asked', async () => {
    const edits = [
      ['touch x', 'rm x'],
      ['mkdir tests; touch tests/数.py'],
      ['echo 1 >a'],
      ['echo 2 >a'],
      ['rm kept'],
    ];
    const { result } = await trial(
      edits.flatMap((turns) => [...turns, QUIET]),
      {
        files: REPORTING,
        credit: { blocks: 'all', control: false },
      },
    );
    expect(briefly(result)).toEqual([
      ['x', 'net_zero', null],
      ['tests/数.py', 'touches_tests', null],
      ['a', 'path_edited_later', null],
      ['a', 'ok', 0],
      ['kept', 'ok', -0.5],
    ]);
  });

  test.concurrent("reads SWE-bench's report by instance id, and its lists as JSON text", async () => {
    const files = {
      ...REPORTING,
      ...report((verdict) => `{"other": {"resolved": false}, "org__repo-1": ${verdict}}`),
      'tests/config.json': JSON.stringify({
        instance_id: 'org__repo-1',
        fail_to_pass: '["a", "b"]',
        pass_to_pass: '["kept"]',
      }),
    };
    const { result } = await trial(['touch a b'], { files, credit: {}, verify: 'fresh' });
    expect(result.reward).toBe(1);
    expect(briefly(result)).toEqual([['a,b', 'ok', 1.5]]);
  });

  test.concurrent.each([
    [
      'strict',
      [
        ['a,b,scratch', 'path_edited_later', null],
        ['scratch', 'ok', 0],
      ],
    ],
    ['net', [['a,b', 'ok', 1.5]]],
  ])('under rule %s, for a fix made with a scratch script', async (rule, blocks) => {
    const { result } = await trial(['touch scratch a b', QUIET, 'rm scratch'], {
      files: REPORTING,
      credit: { rule, control: false },
    });
    expect(briefly(result)).toEqual(blocks);
  });

  test.concurrent('judges no more than max_blocks, and says so of the rest', async () => {
    const { result } = await trial(['touch a', QUIET, 'touch b', QUIET, 'touch c'], {
      files: REPORTING,
      credit: { blocks: 'all', max_blocks: 2, control: false },
    });
    expect(result.credit.blocks.filter(({ delta }) => delta === null)).toMatchObject([
      { why: 'max_blocks is 2' },
    ]);
  });

  test.concurrent('verifies no patch twice', async () => {
    const runs = join(tempDir(), 'runs');
    // Each block is a file that the graded patch leaves out, so every counterfactual is the final patch.
    const { result } = await trial(['touch a_test.go', QUIET, 'touch b_test.go'], {
      files: verifier(`echo >>${runs}; echo 1 >$logs/reward.txt`),
      credit: { blocks: 'all', utility: 'reward' },
      verify: 'fresh',
      guards: { drop_test_changes: true },
    });
    expect(briefly(result)).toEqual([
      ['a_test.go', 'ok', 0],
      ['b_test.go', 'ok', 0],
    ]);
    expect(readFileSync(runs, 'utf8')).toBe('\n');
  });

  test.concurrent('under rule net takes the configured test paths', async () => {
    const { result } = await trial(
      ['touch a_test.go', QUIET, 'touch x.golden', QUIET, 'touch test_a.py a b'],
      {
        files: REPORTING,
        credit: { rule: 'net', control: false },
        test_paths: { also: ['*.golden'], except: ['test_a.py'] },
      },
    );
    expect(briefly(result)).toEqual([
      ['a_test.go', 'touches_tests', null],
      ['x.golden', 'touches_tests', null],
      ['a,b,test_a.py', 'ok', 1.5],
    ]);
  });

  test.concurrent('has no eligible block when only ignored files change', async () => {
    const { result } = await trial(['touch x.pyc'], {
      files: { 'environment/.gitignore': '*.pyc' },
      credit: {},
    });
    expect(result.credit).toEqual({ status: 'no_eligible_block', selected: null, blocks: [] });
  });
});

describe('credit is unavailable, and the reward stands, when', () => {
  async function expectUnavailable(script, request, why) {
    const { result } = await trial(script, { credit: { utility: 'reward', control: false }, ...request });
    expect(result).toMatchObject({ status: 'scored', reward: 1, credit: { status: 'unavailable' } });
    expect(result.credit.why).toMatch(why);
    expect(result.credit.blocks.filter((block) => block.delta !== null)).toEqual([]);
  }

  test.concurrent('the task has no report', () =>
    expectUnavailable([HELLO], { credit: {} }, /ask for utility "reward"/),
  );

  test.concurrent('the work was done outside the workspace', () =>
    expectUnavailable(
      ['touch ../installed notes'],
      { files: verifier('ls .. | grep -c installed >$logs/reward.txt'), credit: { utility: 'reward' } },
      /control disagrees/,
    ),
  );

  test.concurrent('a test is flaky', () => {
    const seen = join(tempDir(), 'seen');
    const files = verifier(`[[ -e ${seen} ]]; echo $? >$logs/reward.txt; touch ${seen}`);
    return expectUnavailable([HELLO], { files, credit: { utility: 'reward' } }, /control disagrees/);
  });

  test.concurrent.each([
    ['has no tests_status', '{"resolved": true}', /tests_status/],
    ['is of another instance', '{"a": {}, "b": {}}', /no verdict for one instance/],
  ])('the report %s', (_what, json, why) => {
    const files = {
      ...REPORTING,
      ...verifier(`echo 1 >$logs/reward.txt; echo '${json}' >$logs/report.json`),
    };
    return expectUnavailable([HELLO], { files, credit: {} }, why);
  });

  test.concurrent('the verifier gives no reward without the block, nor on the solution', () =>
    expectUnavailable(
      ['touch mine'],
      { files: verifier('cat mine && echo 1 >$logs/reward.txt') },
      /counterfactual failed.*no reward/,
    ),
  );

  test.concurrent('a later block made a folder of the file that this one removed', () =>
    expectUnavailable(
      ['rm swap', QUIET, `mkdir -p swap/tests; touch swap/tests/f; ${HELLO}`],
      { files: { 'environment/swap': '' } },
      /would also remove swap\/tests\/f/,
    ),
  );

  test.concurrent('the snapshots are destroyed', () =>
    expectUnavailable([`${HELLO}; mv ../state/git/objects ../state/lost`], {}, /git/),
  );
});

describe('in a task with several steps', () => {
  const step = (name, check, setUp = 'true') => ({
    [`steps/${name}/instruction.md`]: `Do ${name}.`,
    [`steps/${name}/workdir/setup.sh`]: setUp,
    [`steps/${name}/tests/test.sh`]: verifier(
      `touch verified-${name}; ${check} && r=1 || r=0; echo $r >$logs/reward.txt`,
    )['tests/test.sh'],
  });
  const files = (
    toml,
    { least = '', setUp = 'cp lib copy; true', check = '[[ -e copy && -e b ]]' } = {},
  ) => ({
    'task.toml': `${toml}\nsteps = [{ name = "a"${least} }, { name = "b" }]`,
    ...step('a', '[[ -e a ]]'),
    ...step('b', check, setUp),
  });
  // An edit that only the next step needs, one for each step's own tests, and one that nothing needs.
  const script = ['touch lib', QUIET, `${SUBMIT}; touch a`, 'touch b', QUIET, 'touch notes'];
  const creditOf = async (task, rule = 'strict') =>
    (await trial(script, { files: task, credit: { utility: 'reward', blocks: 'all', rule } })).result.credit;

  test.concurrent.each([
    ['mean', 'strict', files(''), [0.5, 0.5, 0.5, 0]],
    ['final', 'net', files('multi_step_reward_strategy = "final"'), [1, 0, 1, 0]],
    ['a threshold', 'net', files('', { least: ', min_reward = 1' }), [0.5, 1, 0.5, 0]],
  ])('an edit is worth what the reward loses without it, under %s and %s', async (_, rule, task, deltas) => {
    const blocks = [
      [0, 'lib'],
      [2, 'a'],
      [3, 'b'],
      [5, 'notes'],
    ];
    expect(await creditOf(task, rule)).toMatchObject({
      status: 'ok',
      blocks: blocks.map(([turn, path], at) => ({
        start_step: turn,
        end_step: turn,
        paths: [path],
        delta: deltas[at],
      })),
    });
  });

  test.concurrent('an edit without which a later step cannot be set up has no delta', async () => {
    const { status, why, blocks } = await creditOf(files('', { setUp: 'cp lib copy' }));
    expect([blocks[0].delta, status === 'ok' ? blocks[0].why : why]).toEqual([
      null,
      expect.stringContaining('setup.sh exited'),
    ]);
  });

  test.concurrent('the control finds a step that rests on what an earlier verifier wrote', async () => {
    expect(await creditOf(files('', { check: '[[ -e verified-a ]]' }))).toMatchObject({
      status: 'unavailable',
      why: expect.stringContaining('(reward 1, 0) than the work did (reward 1, 1)'),
    });
  });
});
