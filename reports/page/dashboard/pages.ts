/** The dashboard's pages. Each fetches what the address asks for, and draws it. */
import type { StepRow, TaskTally } from '../../../core/rows';
import type { Live, TrialDetail, TrialRow } from '../../data';
import { h, type Child } from '../dom';
import { whole } from '../format';
import { resultsView } from '../results';
import type { State } from '../state';
import { trialBody, verdictTag } from '../trial';
import { api } from './api';
import { overviewView } from './overview';
import { empty, link, type Act } from './parts';
import { tasksView, trainingView } from './training';

export interface Drawn {
  elements: Child[];
  /** What the arrow keys step through. */
  order?: { id: string }[];
}

interface Page {
  title?: string;
  everyMs: number;
  load(state: State, act: Act): Promise<Drawn>;
}

/** "key=value" is a label and "run:NAME" a run. Any other word is a task, and "task:" takes the rest of the line. */
function queryOf(filter: string): URLSearchParams {
  const [words = '', task] = filter.split(/(?:^|\s)task:(.*)/s);
  const pairs = words
    .split(/\s+/)
    .filter(Boolean)
    .map((word) =>
      word.startsWith('run:')
        ? ['run', word.slice('run:'.length)]
        : [word.includes('=') ? 'label' : 'task', word],
    );
  return new URLSearchParams(task === undefined ? pairs : [...pairs, ['task', task]]);
}

const get = <T>(name: string, { filter }: State, more = ''): Promise<T> =>
  api<T>(`ui/api/${name}?${queryOf(filter).toString()}${more}`);

export const PAGES: Record<string, Page> = {
  overview: {
    title: 'Overview',
    everyMs: 2000,
    async load(state, act) {
      const terms = queryOf(state.filter).getAll('label');
      const labels = Object.fromEntries(terms.map((term) => term.split(/=(.*)/s).slice(0, 2))) as Record<
        string,
        string
      >;
      return overviewView(await get<Live>('overview', state), labels, act);
    },
  },
  training: {
    title: 'Training',
    everyMs: 10_000,
    load: async (state) => ({
      elements: trainingView(
        await get<{ by: string; steps: StepRow[] }>(
          'steps',
          state,
          state.by && `&by=${encodeURIComponent(state.by)}`,
        ),
      ),
    }),
  },
  tasks: {
    title: 'Tasks',
    everyMs: 10_000,
    load: async (state) => ({ elements: tasksView(await get<TaskTally[]>('tasks', state)) }),
  },
  results: {
    title: 'Results',
    everyMs: 10_000,
    async load(state) {
      const { trials, more } = await get<{ trials: TrialRow[]; more: boolean }>('trials', state);
      if (trials.length === 0)
        return {
          elements: [
            empty(state.filter ? 'No finished trial matches the filter.' : 'No trial has finished.'),
          ],
        };
      const { elements, order } = resultsView(trials, state);
      const note =
        more && h('p', 'note', `These are the latest ${whole(trials.length)}. A filter finds earlier ones.`);
      return { elements: [note, ...elements], order };
    },
  },
  group: {
    everyMs: 5000,
    async load({ group }) {
      const members = await api<TrialDetail[]>(`ui/api/groups/${encodeURIComponent(group)}`);
      const columns = members.map((detail) => {
        const { result } = detail;
        const heading = h('h2', '', verdictTag(result), ' ', link({ trial: result.id }, result.id));
        return h('section', 'panel body', heading, ...trialBody(detail));
      });
      return {
        elements: [
          h('h2', 'heading', `Group ${group}`),
          columns.length > 0 ? h('div', 'members', ...columns) : empty('It has no trials.'),
        ],
        order: members.map(({ result }) => result),
      };
    },
  },
};
